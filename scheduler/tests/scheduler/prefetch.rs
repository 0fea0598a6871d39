//! Blocks come back before they are needed.

use std::time::Duration;

use terrace_kvcache::{Purpose, Tier};
use terrace_scheduler::{Command, Hint, HintRefusal, Prefetch, Role, Strategy};

use crate::rig::{FIRST, Rig, limits, rank};

const MINUTE: Duration = Duration::from_secs(60);

/// The device has 16 blocks, and the first 6 of `[1; 25]` are only on the host.
fn rig(prefetch: Prefetch) -> Rig {
    let mut config = rank(Role::Both, [16, 200, 0]);
    config.limits.max_num_seqs = 1;
    let mut rig = Rig::with(vec![config], Strategy { prefetch, ..Strategy::default() });
    rig.serve(&[1; 25]);
    rig.serve(&[0; 64]);
    rig
}

fn prefetches(rig: &Rig) -> (u64, u64) {
    let host = rig.scheduler.cache().stats().tiers[Tier::Host];
    (host.prefetch_used, host.prefetch_wasted)
}

#[test]
fn queue_loads_while_the_request_waits_and_none_does_not() {
    for (prefetch, early) in [(Prefetch::None, 0), (Prefetch::Queue, 24)] {
        let mut rig = rig(prefetch);
        rig.add(0, &[2; 5], 4);
        rig.schedule(FIRST);
        rig.add(1, &[1; 25], 1);
        rig.finish_copies();
        assert_eq!(rig.lookup(&[1; 25])[0], early);
        rig.drain(2);
        assert_eq!(rig.outcome(1).hit_tokens.0, [0, 24, 0, 0]);
        assert_eq!(prefetches(&rig), (early as u64 / 4, 0));
    }
}

#[test]
fn a_hint_ends_when_its_blocks_have_moved() {
    let mut rig = rig(Prefetch::None);
    let id = rig.hint(Hint::Prefetch(Duration::ZERO), &[1; 25]);
    let done = |rig: &Rig| rig.log.last().unwrap().1 == Command::HintDone { id, held: Ok(0) };
    assert!(!done(&rig));
    rig.finish_copies();
    assert!(done(&rig) && rig.lookup(&[1; 25]) == [24, 0, 0, 0]);
    rig.hint(Hint::Demote, &[1; 25]);
    assert_eq!((rig.lookup(&[1; 25]), prefetches(&rig)), ([0, 24, 0, 0], (0, 6)));
}

#[test]
fn demoting_with_no_lower_tier_is_refused() {
    let mut rig = Rig::new(limits(4, 8));
    assert_eq!(rig.scheduler.hint(Hint::Demote, Default::default()), Err(HintRefusal::NoLowerTier));
}

#[test]
fn a_hold_outlasts_other_traffic_until_its_time_is_up() {
    let mut rig = rig(Prefetch::None);
    rig.hint(Hint::Prefetch(MINUTE), &[1; 25]);
    (2..5).for_each(|token| _ = rig.serve(&[token; 33]));
    assert_eq!(rig.lookup(&[1; 25]), [24, 0, 0, 0]);
    rig.wait(MINUTE);
    assert_eq!(rig.held_blocks(), 0);
}

#[test]
fn holds_keep_to_their_budget_and_give_way_to_a_request_that_needs_their_room() {
    for (prompt, output) in [(64, 1), (4, 60)] {
        let mut rig = rig(Prefetch::None);
        rig.hint(Hint::Prefetch(MINUTE), &[0; 64]);
        rig.hint(Hint::Prefetch(MINUTE), &[1; 25]);
        rig.finish_copies();
        assert_eq!(rig.held_blocks(), 8);
        rig.add(0, &vec![2; prompt], output);
        rig.drain(2);
        assert_eq!(rig.outcome(0).tokens.len(), output);
    }
}

/// A conversation that pauses for a minute while other prompts flush the device.
fn converse(prefetch: Prefetch, turns: usize) -> (Rig, Vec<[usize; 4]>) {
    let (mut rig, mut hits) = (rig(prefetch), Vec::new());
    for turn in 0..turns {
        hits.push(rig.serve(&vec![5; 17 + 4 * turn]));
        rig.serve(&[&[6, turn as u32][..], &[6; 62]].concat());
        rig.wait(MINUTE);
        rig.finish_copies();
    }
    (rig, hits)
}

#[test]
fn next_turn_brings_a_conversation_back_once_it_has_seen_a_pause() {
    let (_, hits) = converse(Prefetch::NextTurn, 4);
    assert_eq!(hits[1..], [[0, 16, 0, 0], [20, 0, 0, 0], [24, 0, 0, 0]]);
    assert_eq!(converse(Prefetch::Queue, 4).1[3], [0, 24, 0, 0]);
}

#[test]
fn cutting_a_trace_short_changes_no_earlier_decision() {
    let [(short, _), (long, _)] = [3, 6].map(|turns| converse(Prefetch::NextTurn, turns));
    assert!(short.transfers().any(|transfer| transfer.purpose == Purpose::Prefetch));
    assert!(long.log.starts_with(&short.log));
}

#[test]
fn a_hold_ends_before_a_running_request_is_preempted() {
    let mut rig = Rig::with(vec![rank(Role::Both, [16, 200, 0])], Strategy::default());
    rig.serve(&[1; 33]);
    rig.hint(Hint::Prefetch(MINUTE), &[1; 33]);
    (0..4).for_each(|id| rig.add(id, &[2 + id as u32; 4], 12));
    rig.drain(2);
    assert_eq!((rig.scheduler.stats().preemptions, rig.held_blocks()), (0, 0));
}

#[test]
fn in_pools_a_hint_warms_the_rank_that_will_compute_the_prompt() {
    let ranks = [Role::Prefill, Role::Decode].map(|role| rank(role, [48, 200, 0]));
    let mut rig =
        Rig::with(ranks.into(), Strategy { min_prefill_tokens: 16, ..Strategy::default() });
    rig.add(0, &[1; 41], 9);
    rig.drain(2);
    let history = [&[1; 41][..], &rig.outcome(0).tokens].concat();
    for (more, hits) in [(2, 48), (30, 40)] {
        let next = [&history[..], &vec![more as u32 % 7; more]].concat();
        for hint in [Hint::Demote, Hint::Prefetch(Duration::ZERO)] {
            rig.hint(hint, &next);
            rig.drain(2);
        }
        assert_eq!(rig.serve(&next), [hits, 0, 0, 0]);
    }
}
