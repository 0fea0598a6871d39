//! Blocks leave the device and come back.

use std::time::Duration;

use terrace_kvcache::{PeerId, Place, Policy, Purpose, Tier, WritePolicy};
use terrace_scheduler::{FinishReason, Hint, Prefetch, Role, Routing, Strategy};

use crate::rig::{FIRST, Rig, rank};

/// Loads only on admission.
fn rig(blocks: [u32; 3], write: WritePolicy) -> Rig {
    let cache = Policy { write, ..Policy::default() };
    let strategy = Strategy { cache, prefetch: Prefetch::None, ..Strategy::default() };
    Rig::with(vec![rank(Role::Both, blocks)], strategy)
}

#[test]
fn a_conversation_comes_back_from_the_nearest_tier_that_has_it() {
    let cases = [
        ([8, 32, 32], 0, [0, 28, 0, 0]),
        ([8, 0, 32], 32, [0, 0, 28, 0]),
        ([8, 0, 32], 0, [0, 0, 0, 28]),
    ];
    for (blocks, borrowed, hits) in cases {
        let mut rig = rig(blocks, WritePolicy::Through);
        rig.borrow(PeerId(0), borrowed);
        rig.serve(&[1; 29]);
        rig.serve(&[2; 29]);
        assert_eq!(rig.serve(&[1; 29]), hits);
        assert_eq!(rig.computed_tokens[0], 29 + 29 + 1);
        let loads = rig.transfers().filter(|transfer| transfer.purpose == Purpose::Load);
        assert_eq!(loads.count(), 1, "in one copy");
    }
}

#[test]
fn write_back_copies_only_what_is_evicted_and_adds_the_tiers_up() {
    let mut rig = rig([16, 16, 24], WritePolicy::Back);
    rig.serve(&[0; 33]);
    assert_eq!(rig.transfers().count(), 0);
    (1..5).for_each(|token| _ = rig.serve(&[token; 33]));
    for token in 0..5 {
        assert_eq!(
            rig.lookup(&[token; 32]).iter().sum::<usize>(),
            32,
            "40 blocks fit in no one tier"
        );
    }
    assert_eq!(rig.serve(&[0; 33]).iter().sum::<usize>(), 32);
}

#[test]
fn write_after_reuse_copies_only_what_a_second_request_used() {
    let mut rig = rig([8, 32, 0], WritePolicy::Reuse);
    rig.serve(&[1; 17]);
    assert_eq!(rig.transfers().count(), 0);
    rig.serve(&[1; 29]);
    rig.serve(&[2; 29]);
    assert_eq!(rig.lookup(&[1; 28]), [0, 16, 0, 0]);
}

#[test]
fn a_lower_tier_evicts_tails_first_though_they_were_written_later() {
    let mut rig = rig([8, 10, 0], WritePolicy::Through);
    [&[1; 13][..], &[1; 25], &[2; 29], &[3; 29]]
        .into_iter()
        .for_each(|prompt| _ = rig.serve(prompt));
    assert_eq!(rig.lookup(&[1; 24]), [0, 12, 0, 0]);
}

#[test]
fn a_tier_that_loads_slower_than_the_device_computes_is_not_used() {
    for (copy_ms, hits) in [(1, 28), (1000, 0)] {
        let mut rig = rig([8, 32, 0], WritePolicy::Through);
        rig.add(0, &[1; 29], 1);
        rig.schedule(FIRST);
        rig.wait(Duration::from_millis(400));
        rig.drain(1);
        rig.serve(&[2; 29]);
        rig.copy_time = Duration::from_millis(copy_ms);
        assert_eq!(rig.serve(&[1; 29])[1], 28, "the first load measures it");
        assert_eq!(rig.serve(&[2; 29])[1], hits);
    }
}

#[test]
fn a_failed_load_is_computed_from_the_first_bad_block() {
    let mut rig = rig([8, 32, 0], WritePolicy::Through);
    rig.serve(&[1; 29]);
    rig.serve(&[2; 29]);
    rig.add(0, &[1; 29], 1);
    rig.run_steps(2);
    rig.wait(Duration::from_millis(7));
    rig.finish_copy(0, 3);
    assert_eq!(rig.lookup(&[1; 28]), [12, 0, 0, 0], "what was not read is not offered again");
    rig.drain(2);
    assert_eq!(rig.outcome(0).hit_tokens.0, [0, 12, 0, 0]);
    let host = rig.scheduler.cache().stats().tiers[Tier::Host];
    assert_eq!((host.loaded.blocks, host.loaded.failures), (3, 1));
    assert_eq!(host.stalled, Duration::from_millis(7));
}

#[test]
fn a_lost_peer_takes_only_its_own_blocks_with_it() {
    let mut rig = rig([8, 0, 0], WritePolicy::Through);
    (0..2).for_each(|peer| rig.borrow(PeerId(peer), 7));
    rig.serve(&[1; 29]);
    rig.serve(&[2; 29]);
    rig.hint(Hint::Demote, &[2; 28]);
    rig.borrow(PeerId(0), 0);
    assert_eq!([rig.lookup(&[1; 28]), rig.lookup(&[2; 28])], [[0; 4], [0, 0, 28, 0]]);
}

#[test]
fn one_rank_finds_what_another_put_in_the_remote_tier() {
    let mut lender = rank(Role::Both, [8, 0, 0]);
    lender.tiers.lent_blocks = 8;
    let routing = Routing::RoundRobin;
    let mut rig = Rig::with(vec![lender; 2], Strategy { routing, ..Strategy::default() });
    rig.serve(&[1; 29]);
    assert_eq!(rig.serve(&[1; 29]), [0, 0, 28, 0]);
    assert_eq!(rig.computed_tokens, [29, 1]);
    assert!(rig.transfers().any(|transfer| transfer.from == Place::Lent(FIRST)));
}

#[test]
fn an_offload_during_a_step_takes_only_the_blocks_that_are_complete() {
    let mut rig = rig([16, 32, 0], WritePolicy::Back);
    rig.add(0, &[1; 41], 1);
    (0..2).for_each(|_| drop(rig.schedule(FIRST)));
    rig.complete(FIRST);
    rig.run_layer(FIRST);
    rig.hint(Hint::Demote, &[1; 41]);
    assert_eq!(rig.copying[0].blocks.len(), 4);
    rig.drain(2);
    rig.serve(&[2; 61]);
    assert_eq!(rig.serve(&[1; 41]), [0, 40, 0, 0]);
}

#[test]
fn no_block_is_reused_under_a_slow_copy() {
    let mut rig = rig([8, 32, 0], WritePolicy::Through);
    rig.add(0, &[1; 29], 1);
    rig.run_steps(2);
    rig.add(1, &[2; 29], 1);
    rig.run_steps(2);
    assert_eq!(rig.scheduler.stats().waiting, 1, "the offload still pins the blocks");
    rig.drain(2);

    rig.add(2, &[1; 29], 1);
    rig.run_steps(2);
    rig.cancel(2);
    rig.add(3, &[3; 29], 1);
    rig.run_steps(2);
    assert_eq!(rig.scheduler.stats().waiting, 1, "the load still pins the blocks");
    rig.drain(2);
    assert_eq!(rig.held_blocks(), 0);
}

#[test]
fn two_requests_whose_prefixes_fit_together_and_whose_prompts_do_not_both_finish() {
    for prefetch in [Prefetch::None, Prefetch::Queue] {
        let strategy = Strategy { prefetch, ..Strategy::default() };
        let mut rig = Rig::with(vec![rank(Role::Both, [10, 64, 0])], strategy);
        [&[1; 17][..], &[2; 17], &[3; 40]].into_iter().for_each(|prompt| _ = rig.serve(prompt));
        (1..3).for_each(|id| rig.add(id, &[id as u32; 30], 4));
        rig.drain(2);
        for id in 1..3 {
            assert_eq!(rig.outcome(id).finish, Some(FinishReason::Length));
            assert_eq!(rig.outcome(id).hit_tokens[Tier::Host], 16);
        }
    }
}

#[test]
fn pinned_blocks_make_requests_wait_and_do_not_preempt_them_all() {
    let mut rig = rig([16, 64, 0], WritePolicy::Through);
    (0..4).for_each(|id| rig.add(id, &[id as u32; 15], 14));
    rig.run_steps(1);
    assert_eq!(rig.scheduler.stats().preemptions, 1, "its blocks come free when the copy ends");
    rig.drain(1);
    assert!(rig.scheduler.stats().preemptions <= 3);
}
