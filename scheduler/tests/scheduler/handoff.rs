//! Requests that are split between a prefill rank and a decode rank, and the choice of ranks.

use terrace_kvcache::{PeerId, Place, Purpose};
use terrace_scheduler::{
    Command, FinishReason, Handoff, RankId, RequestId, RequestPart, Role, Stopping, Strategy,
};

use crate::rig::{Rig, limits, rank};
use crate::toy::{LAYERS, expected};

const MODES: [Handoff; 3] = [Handoff::Pull, Handoff::Push, Handoff::Layerwise];
const PREFILL: RankId = RankId(0);
const DECODE: RankId = RankId(1);

fn pools(handoff: Handoff, min_prefill_tokens: usize) -> Rig {
    let ranks = [Role::Prefill, Role::Decode].map(|role| rank(role, [32, 0, 0]));
    Rig::with(ranks.into(), Strategy { handoff, min_prefill_tokens, ..Strategy::default() })
}

fn handed_over(rig: &Rig) -> u64 {
    rig.scheduler.cache().stats().handoff.blocks
}

#[test]
fn the_decode_rank_gets_only_the_blocks_that_it_lacks() {
    for mode in MODES {
        let mut rig = pools(mode, 0);
        rig.add(0, &[1; 42], 5);
        rig.drain(2);
        assert_eq!((&rig.computed_tokens[..], handed_over(&rig)), (&[42, 2 + 4][..], 10));
        assert_eq!(rig.outcome(0).tokens, expected(&[1; 42], &Stopping::after(5)));
        assert_eq!(rig.serve(&[&[1; 40][..], &[2; 13]].concat()), [40, 0, 0, 0]);
        assert_eq!((handed_over(&rig), rig.held_blocks()), (13, 0), "{mode:?}");
    }
}

#[test]
fn push_sends_after_each_step_and_layerwise_during_it() {
    for (mode, early) in MODES.into_iter().zip([[0, 0], [0, 1], [1, LAYERS]]) {
        let mut rig = pools(mode, 0);
        rig.add(0, &[1; 42], 1);
        rig.schedule(DECODE);
        rig.schedule(PREFILL).unwrap();
        rig.run_layer(PREFILL);
        let during = rig.copying.len();
        rig.complete(PREFILL);
        assert_eq!([during, rig.copying.len()], early, "{mode:?}");
        rig.drain(2);
    }
}

#[test]
fn a_short_prompt_skips_the_prefill_pool() {
    let mut rig = pools(Handoff::Pull, 20);
    rig.serve(&[1; 19]);
    rig.serve(&[1; 35]);
    assert_eq!(rig.computed_tokens, [0, 19 + 19]);
}

#[test]
fn the_same_prompt_twice_finishes_with_nothing_to_send() {
    for mode in MODES {
        let mut rig = pools(mode, 0);
        (0..2).for_each(|_| _ = rig.serve(&[1; 41]));
        (0..2).for_each(|id| rig.add(id, &[2; 41], 3));
        rig.drain(2);
        assert_eq!((handed_over(&rig), rig.held_blocks()), (20, 0), "{mode:?}");
    }
}

#[test]
fn a_cancel_at_any_point_of_a_handoff_returns_the_blocks_of_both_sides() {
    for (mode, actions) in MODES.into_iter().flat_map(|mode| (0..12).map(move |n| (mode, n))) {
        let mut rig = pools(mode, 0);
        rig.add(0, &[1; 42], 5);
        for _ in 0..actions {
            [DECODE, PREFILL].into_iter().for_each(|rank| drop(rig.schedule(rank)));
            rig.run_layer(PREFILL);
        }
        // No copy has ended yet, so each completion arrives late.
        rig.cancel(0);
        rig.run_steps(2);
        rig.drain(2);
        assert_eq!((rig.outcome(0).finish, rig.held_blocks()), (Some(FinishReason::Cancelled), 0));
    }
}

#[test]
fn a_prefill_peer_that_stops_costs_a_recompute() {
    let (mut rig, peer) = (Rig::new(limits(4, 32)), PeerId(3));
    let request = rig.request(0, &[1; 42], Stopping::after(2));
    rig.scheduler.add_part(request, RequestPart::Decode { peer, lease: 7 }).unwrap();
    rig.check();
    rig.run_steps(2);
    assert_eq!(
        (rig.copying[0].from, rig.copying[0].purpose),
        (Place::Peer(peer), Purpose::Handoff)
    );
    rig.finish_copy(0, 4);
    rig.drain(2);
    assert_eq!(rig.log.last().unwrap().1, Command::EndLease { peer, lease: 7 });
    assert_eq!((rig.computed_tokens[0], rig.held_blocks()), (42 - 16 + 1, 0));
}

#[test]
fn a_lease_ends_when_it_is_released_or_its_time_is_up() {
    let mut rig = Rig::new(limits(4, 32));
    for id in 0..2 {
        let request = rig.request(id, &[id as u32; 42], Stopping::after(1));
        rig.scheduler.add_part(request, RequestPart::Prefill).unwrap();
    }
    rig.drain(2);
    assert_eq!(rig.held_blocks(), 20);
    rig.scheduler.end_lease(RequestId(0));
    rig.wait(rig.config.strategy.lease / 2);
    assert_eq!(rig.held_blocks(), 10);
    rig.wait(rig.config.strategy.lease / 2);
    assert_eq!(rig.held_blocks(), 0);
}

#[test]
fn a_request_goes_to_its_prefix_unless_that_rank_is_much_busier() {
    let mut rig = Rig::with(vec![rank(Role::Both, [64, 0, 0]); 2], Strategy::default());
    [1, 2, 2, 2].into_iter().for_each(|token| _ = rig.serve(&[token; 101]));
    assert_eq!(rig.computed_tokens, [101, 103]);
    (0..8).for_each(|id| rig.add(id, &[2; 101], 50));
    assert!(rig.scheduler.rank_stats(RankId(0)).waiting > 0);
    assert!(rig.scheduler.rank_stats(RankId(1)).waiting > 3);
}

#[test]
fn a_prompt_stays_on_the_decode_rank_that_has_nearly_all_of_it() {
    let mut rig = pools(Handoff::Pull, 8);
    rig.add(0, &[1; 5], 100);
    rig.drain(2);
    let next = [&[1; 5][..], &rig.outcome(0).tokens, &[2; 9]].concat();
    assert_eq!((rig.serve(&next), rig.computed_tokens[0]), ([104, 0, 0, 0], 0));
}

#[test]
fn a_decode_request_loads_what_its_own_tiers_have_and_pulls_the_rest() {
    let mut rig = Rig::with(vec![rank(Role::Both, [16, 64, 0])], Strategy::default());
    rig.serve(&[1; 25]);
    rig.serve(&[2; 64]);
    let request = rig.request(0, &[1; 41], Stopping::after(1));
    rig.scheduler.add_part(request, RequestPart::Decode { peer: PeerId(0), lease: 0 }).unwrap();
    rig.drain(2);
    assert_eq!((rig.outcome(0).hit_tokens.0, handed_over(&rig)), ([0, 24, 0, 0], 4));
}
