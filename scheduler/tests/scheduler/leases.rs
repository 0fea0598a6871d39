//! Leases that no one collects give way to requests that need their room.

use std::time::Duration;

use terrace_scheduler::{RequestPart, Stopping};

use crate::rig::{FIRST, Rig, limits};
use crate::toy::{content, expected};

const GRACE: Duration = Duration::from_secs(1);

/// A pool of 32 blocks, with a lease of 10 on each of three prompts.
fn leased() -> Rig {
    let mut rig = Rig::new(limits(4, 32));
    for id in 0..3 {
        let request = rig.request(id, &[id as u32; 41], Stopping::after(1));
        rig.scheduler.add_part(request, RequestPart::Prefill).unwrap();
        rig.drain(2);
    }
    rig
}

/// The blocks that a peer gets of a leased prompt.
fn pull(rig: &mut Rig, id: u32) -> usize {
    let held = rig.scheduler.hold_for_peer(content(&[id; 41], 4).block_hashes());
    held.holds.into_iter().for_each(|hold| rig.scheduler.let_go(hold));
    rig.check();
    held.blocks.len()
}

#[test]
fn a_waiting_request_takes_the_oldest_lease_once_its_peer_has_had_time_to_come() {
    let mut rig = leased();
    rig.add(9, &[5; 24], 1);
    rig.run_steps(2);
    assert_eq!((rig.scheduler.stats().waiting, rig.scheduler.leases()), (1, 3));
    rig.wait(GRACE);
    rig.drain(2);
    assert_eq!(rig.outcome(9).tokens, expected(&[5; 24], &Stopping::after(1)));
    assert_eq!((rig.scheduler.leases(), rig.held_blocks()), (2, 20));
    // A late pull gets the blocks that were not overwritten, and its worker computes the rest.
    assert_eq!([0, 1, 2].map(|id| pull(&mut rig, id)), [6, 10, 10]);
    rig.wait(rig.config.strategy.lease);
    assert_eq!((rig.scheduler.leases(), rig.held_blocks()), (0, 0));
}

#[test]
fn a_stream_that_grows_takes_leases_before_it_preempts() {
    let mut rig = leased();
    rig.wait(GRACE);
    (8..10).for_each(|id| rig.add(id, &[id as u32 - 3; 3], 30));
    rig.drain(2);
    assert_eq!(rig.outcome(9).tokens, expected(&[6; 3], &Stopping::after(30)));
    assert_eq!((rig.scheduler.stats().preemptions, rig.scheduler.leases()), (0, 1));
}

#[test]
fn a_lease_that_is_being_pulled_is_left_alone() {
    let mut rig = leased();
    rig.wait(GRACE);
    pull(&mut rig, 0);
    rig.serve(&[5; 48]);
    assert_eq!([0, 1, 2].map(|id| pull(&mut rig, id)), [10, 0, 10]);

    // A pull that is never finished protects it for no longer than the first grace did.
    rig.add(9, &[6; 128], 1);
    rig.run_steps(2);
    rig.wait(GRACE);
    rig.drain(2);
    assert_eq!((rig.scheduler.leases(), rig.held_blocks()), (0, 0));
}

#[test]
fn no_lease_is_taken_for_a_request_that_would_still_not_fit() {
    let mut rig = leased();
    rig.wait(GRACE);
    rig.add(8, &[5; 5], 3);
    rig.add(9, &[6; 128], 1);
    rig.schedule(FIRST).unwrap();
    assert_eq!(rig.scheduler.leases(), 3);
    rig.drain(2);
}
