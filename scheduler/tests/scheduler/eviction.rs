//! Which blocks make way, in which tier, and whether they are loaded or computed.

use std::time::Duration;

use terrace_kvcache::{Eviction, Place, Policy, Tier};
use terrace_scheduler::{Hint, Prefetch, RankId, Role, Routing, Strategy, TokenId};

use crate::rig::{FIRST, Rig, rank};
use crate::toy::content;

const SECOND: Duration = Duration::from_secs(1);

/// One rank that runs one request at a time.
fn rig(blocks: [u32; 3], eviction: Eviction, prefetch: Prefetch) -> Rig {
    let mut config = rank(Role::Both, blocks);
    config.limits.max_num_seqs = 1;
    let cache = Policy { eviction, ..Policy::default() };
    Rig::with(vec![config], Strategy { cache, prefetch, ..Strategy::default() })
}

/// The prompt of a conversation, with this many full rows.
fn prompt(conversation: u32, rows: usize) -> Vec<TokenId> {
    vec![100 + conversation; 4 * rows + 1]
}

fn call_tool(rig: &mut Rig, prompt: &[TokenId]) {
    rig.serve(prompt);
    rig.scheduler.awaits_tool(content(prompt, 4).block_hashes());
}

/// Conversations that call a tool, come back after two seconds, and then end.
fn teach(rig: &mut Rig) {
    for conversation in 100..164 {
        call_tool(rig, &prompt(conversation, 3));
        rig.wait(2 * SECOND);
        rig.serve(&prompt(conversation, 4));
    }
}

#[test]
fn lru_evicts_the_oldest_tail_first_and_spares_what_was_hit() {
    let mut rig = rig([9, 0, 0], Eviction::Lru, Prefetch::None);
    [0, 1, 0, 2].into_iter().for_each(|id| _ = rig.serve(&prompt(id, 3)));
    assert_eq!([0, 1, 2].map(|id| rig.lookup(&prompt(id, 3))[0]), [12, 8, 12]);
}

#[test]
fn the_prefix_of_a_waiting_request_outlasts_newer_ones() {
    for (eviction, hits) in [(Eviction::Predictive, 16), (Eviction::Lru, 0)] {
        let mut rig = rig([9, 0, 0], eviction, Prefetch::None);
        (0..2).for_each(|id| _ = rig.serve(&prompt(id, 4)));
        rig.add(0, &prompt(2, 4), 1);
        rig.add(1, &prompt(0, 5), 1);
        rig.drain(1);
        assert_eq!(rig.outcome(1).cached_tokens, Some(hits));
    }
}

#[test]
fn a_conversation_that_waits_for_a_tool_outlasts_newer_ones_that_have_ended() {
    for (eviction, calls_tool, left) in [
        (Eviction::Predictive, true, 12),
        (Eviction::Predictive, false, 0),
        (Eviction::Lru, true, 0),
    ] {
        let mut rig = rig([9, 0, 0], eviction, Prefetch::None);
        teach(&mut rig);
        if calls_tool {
            call_tool(&mut rig, &prompt(0, 3))
        } else {
            _ = rig.serve(&prompt(0, 3))
        }
        for id in 1..5 {
            rig.wait(SECOND / 4);
            rig.serve(&prompt(id, 3));
        }
        assert_eq!(rig.lookup(&prompt(0, 3))[0], left, "{eviction:?} {calls_tool}");
    }
}

#[test]
fn of_the_conversations_that_are_not_expected_back_the_oldest_goes_first() {
    let mut rig = rig([9, 40, 0], Eviction::Predictive, Prefetch::None);
    teach(&mut rig);
    rig.serve(&prompt(0, 3));
    rig.wait(30 * SECOND);
    (1..7).for_each(|id| _ = rig.serve(&prompt(id, 3)));
    assert_eq!(rig.lookup(&prompt(0, 3)), [0, 12, 0, 0]);
}

#[test]
fn a_shared_prefix_lasts_as_long_as_the_best_conversation_after_it() {
    let mut rig = rig([12, 0, 0], Eviction::Predictive, Prefetch::None);
    teach(&mut rig);
    let after = |id| [&prompt(0, 3)[..12], &prompt(id, 2)].concat();
    (1..3).for_each(|id| _ = rig.serve(&after(id)));
    call_tool(&mut rig, &after(3));
    rig.serve(&after(4));
    (5..9).for_each(|id| _ = rig.serve(&prompt(id, 4)));
    assert_eq!([3, 4].map(|id| rig.lookup(&after(id))[0]), [20, 12]);
}

#[test]
fn a_prefetch_evicts_nothing_that_a_waiting_request_needs() {
    for eviction in [Eviction::Predictive, Eviction::Lru] {
        let mut rig = rig([16, 200, 0], eviction, Prefetch::None);
        for (id, rows) in [(0, 8), (9, 15), (1, 6), (2, 6)] {
            rig.serve(&prompt(id, rows));
        }
        rig.add(0, &prompt(3, 0), 2);
        rig.schedule(FIRST);
        for (id, conversation, rows) in [(1, 4, 0), (2, 1, 6), (3, 2, 6)] {
            rig.add(id, &prompt(conversation, rows), 1);
        }
        rig.hint(Hint::Prefetch(Duration::ZERO), &prompt(0, 8));
        rig.finish_copies();
        assert!(rig.lookup(&prompt(0, 8))[0] > 0, "it takes the room that there is");
        assert_eq!([1, 2].map(|id| rig.lookup(&prompt(id, 6))[0]), [24, 24], "{eviction:?}");
    }
}

#[test]
fn a_full_host_pool_drops_its_duplicates_so_that_the_sizes_add_up() {
    let mut rig = rig([32, 32, 0], Eviction::Predictive, Prefetch::Queue);
    (0..7).for_each(|id| _ = rig.serve(&prompt(id, 8)));
    assert!((0..7).all(|id| rig.lookup(&prompt(id, 8)).iter().sum::<usize>() == 32));
}

#[test]
fn a_full_disk_keeps_getting_the_newest_blocks() {
    let mut rig = rig([32, 0, 16], Eviction::Predictive, Prefetch::Queue);
    (0..12).for_each(|id| _ = rig.serve(&prompt(id, 8)));
    let hashes = content(&prompt(11, 8), 4).block_hashes().clone();
    assert_eq!(rig.scheduler.cache().lookup(FIRST, &[Tier::Disk], &hashes).total(), 8);
}

#[test]
fn a_prefix_is_computed_if_the_link_is_too_busy_to_bring_it_sooner() {
    for (is_busy, hits) in [(false, 8), (true, 0)] {
        let mut rig = Rig::with(vec![rank(Role::Both, [48, 200, 0])], Strategy::default());
        // A row takes about 60 ms to compute, and 20 to load.
        rig.add(0, &prompt(0, 2), 1);
        rig.schedule(FIRST);
        rig.wait(Duration::from_millis(285));
        rig.copy_time = Duration::from_millis(20);
        rig.drain(1);
        for (id, rows) in [(0, 2), (1, 20), (2, 1)] {
            rig.serve(&prompt(id, rows));
            rig.hint(Hint::Demote, &prompt(id, rows));
        }
        assert_eq!(rig.serve(&prompt(2, 1))[1], 4);
        if is_busy {
            rig.hint(Hint::Prefetch(Duration::ZERO), &prompt(1, 20));
        }
        rig.add(1, &prompt(0, 2), 1);
        rig.run_steps(1);
        rig.drain(1);
        assert_eq!(rig.outcome(1).hit_tokens[Tier::Host], hits);
    }
}

/// Two ranks that take turns, each with 16 blocks of which it lends half.
fn lenders(host_blocks: u32) -> Rig {
    let mut lender = rank(Role::Both, [8, host_blocks, 0]);
    lender.tiers.lent_blocks = 8;
    Rig::with(vec![lender; 2], Strategy { routing: Routing::RoundRobin, ..Strategy::default() })
}

#[test]
fn a_rank_takes_its_loan_back_for_requests_and_lends_it_again_when_calm() {
    let mut rig = lenders(0);
    let lent = |rig: &Rig| rig.scheduler.cache().total_occupancy(Tier::Remote).total();
    (0..4).for_each(|id| rig.add(id, &prompt(id as u32, 6), 2));
    [0, 0, 1, 1].into_iter().for_each(|rank| _ = rig.schedule(RankId(rank)));
    assert_eq!((rig.scheduler.stats().running, lent(&rig)), (4, 0));
    rig.drain(2);
    for id in 10..2000 {
        rig.wait(SECOND);
        rig.serve(&prompt(id, 2));
    }
    assert!(lent(&rig) >= 12, "all but the blocks of the latest requests");
}

#[test]
fn a_conversation_that_moves_is_loaded_from_the_rank_that_it_leaves() {
    let mut rig = lenders(32);
    (0..4).for_each(|id| rig.add(id, &prompt(id as u32, 6), 2));
    rig.drain(2);
    rig.serve(&prompt(9, 6));
    assert_eq!(rig.serve(&prompt(9, 7)), [0, 0, 24, 0]);
    let (from, to) = (Place::Device(FIRST), Place::Device(RankId(1)));
    assert!(rig.transfers().any(|transfer| (transfer.from, transfer.to) == (from, to)));
}
