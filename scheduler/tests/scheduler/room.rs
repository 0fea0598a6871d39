//! A full pool holds up only the requests that lack a block.

use std::time::Duration;

use terrace_scheduler::{Role, Strategy};

use crate::rig::{FIRST, Rig, rank};

/// Runs a test with steps filled by tokens and by time, on a pool that these prompts fill exactly. Their
/// prefill is in flight.
fn with_full_pool(prompts: &[usize], host_blocks: u32, test: impl Fn(&mut Rig)) {
    for max_step in [None, Some(Duration::from_secs(1))] {
        let blocks = prompts.iter().map(|len| len.div_ceil(4) as u32).sum();
        let mut config = rank(Role::Both, [blocks, host_blocks, 0]);
        (config.limits.max_num_seqs, config.limits.max_num_batched_tokens) = (16, 256);
        let mut rig = Rig::with(vec![config], Strategy { max_step, ..Strategy::default() });
        (0..).zip(prompts).for_each(|(id, &len)| rig.add(id, &vec![id as u32; len], 6));
        assert_eq!(next_step(&mut rig).len(), prompts.len());
        test(&mut rig);
        rig.drain(2);
    }
}

fn next_step(rig: &mut Rig) -> Vec<u64> {
    let batch = rig.schedule(FIRST).unwrap_or_default();
    batch.chunks.iter().map(|chunk| chunk.request.0).collect()
}

#[test]
fn others_go_on_while_a_victim_lands() {
    with_full_pool(&[4, 5, 5, 5], 0, |rig| {
        assert_eq!(next_step(rig), [1, 2]);
        rig.complete(FIRST);
        assert_eq!(next_step(rig), [0, 1, 2]);
        assert_eq!(rig.scheduler.stats().preemptions, 1);
    });
}

#[test]
fn as_many_victims_land_together_as_are_needed() {
    with_full_pool(&[4, 4, 4, 1, 1, 1, 1], 0, |rig| {
        assert_eq!(next_step(rig), [3]);
        rig.complete(FIRST);
        assert_eq!(next_step(rig), [0, 1, 2, 3]);
        assert_eq!(rig.scheduler.stats().preemptions, 3);
    });
}

#[test]
fn others_go_on_while_a_victim_is_offloaded() {
    with_full_pool(&[4, 4, 5, 3, 24], 64, |rig| {
        rig.complete(FIRST);
        assert_eq!(next_step(rig), [2, 3]);
        assert_eq!(rig.scheduler.stats().preemptions, 1);
        rig.complete(FIRST);
        rig.finish_copies();
        // The copy has made room for the fourth request too, which had not asked for any.
        assert_eq!(next_step(rig), [0, 1, 2, 3]);
    });
}

#[test]
fn preempted_requests_come_back_from_the_host() {
    let (requests, prompt, answer) = (24, 20, 40);
    for depth in [1, 2] {
        let mut config = rank(Role::Both, [120, 240, 0]);
        (config.limits.max_num_seqs, config.limits.max_num_batched_tokens) = (requests, 256);
        let mut rig = Rig::with(vec![config], Strategy::default());
        (0..requests as u64).for_each(|id| rig.add(id, &vec![id as u32; prompt], answer));
        rig.drain(depth);
        let preemptions = rig.scheduler.stats().preemptions as usize;
        let again = rig.computed_tokens[0] - requests * (prompt + answer - 1);
        // Each computes only its last block again, which was not full.
        assert!(preemptions > requests / 2 && again < 4 * preemptions, "{again} for {preemptions}");
    }
}
