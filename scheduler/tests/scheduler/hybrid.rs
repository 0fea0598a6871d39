//! Models with windows and recurrent states: what they hold, and where they can resume.

use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::{CacheGroups, Place, Purpose, Tier, WritePolicy};
use terrace_scheduler::{
    ChunkOutput, Command, Content, Handoff, Hint, Refusal, Request, RequestId, Role, SampledToken,
    Stopping, Strategy, TokenId,
};

use crate::rig::{FIRST, Rig, rank};
use crate::toy::{ALL_GROUPS, HYBRIDS, STATE, WINDOW, WINDOW_ONLY, content, expected};

/// Ranks with blocks of 4 tokens, and this many blocks on the device, the host and the disk.
fn cluster(groups: CacheGroups, roles: &[Role], blocks: [u32; 3], strategy: Strategy) -> Rig {
    let ranks = roles.iter().map(|&role| {
        let mut rank = rank(role, blocks);
        rank.limits.groups = groups;
        rank
    });
    Rig::with(ranks.collect(), strategy)
}

fn single(groups: CacheGroups, blocks: [u32; 3]) -> Rig {
    cluster(groups, &[Role::Both], blocks, Strategy::default())
}

/// `len` tokens, which differ from the first on for each `seed` below 7.
fn text(seed: u32, len: u32) -> Vec<TokenId> {
    (0..len).map(|at| (seed + at * at / 3) % 7).collect()
}

/// The same text, and then another.
fn joined(first: &[TokenId], seed: u32, len: u32) -> Vec<TokenId> {
    [first, &text(seed, len)].concat()
}

/// Runs a request to its end, and returns its prompt with its answer.
fn answer(rig: &mut Rig, prompt: &[TokenId], tokens: usize) -> Vec<TokenId> {
    let id = 500 + rig.outcomes.len() as u64;
    rig.add(id, prompt, tokens);
    rig.drain(2);
    assert_eq!(rig.outcome(id).tokens, expected(prompt, &Stopping::after(tokens)));
    [prompt, &rig.outcome(id).tokens].concat()
}

#[test]
fn a_long_context_takes_window_blocks_only_for_the_window() {
    // 40 rows: 40 full blocks, and 2 in each of 3 rows where keeping all would take 80.
    let mut rig = single(WINDOW, [46, 0, 0]);
    answer(&mut rig, &text(0, 140), 21);
    assert_eq!((rig.computed_tokens[0], rig.scheduler.stats().preemptions), (160, 0));
    let longer = rig.request(1, &text(0, 140), Stopping::after(22));
    let refusal = Refusal::CacheTooSmall { prompt: 140, output: 22, capacity: 160 };
    assert_eq!(rig.scheduler.add(longer), Err(refusal));

    answer(&mut single(WINDOW_ONLY, [3, 0, 0]), &text(0, 150), 50);
}

#[test]
fn the_next_turn_resumes_at_the_end_of_the_answer_or_else_of_the_prompt() {
    for groups in HYBRIDS {
        let mut rig = single(groups, [200, 0, 0]);
        let prompt = text(0, 43);
        let whole = answer(&mut rig, &prompt, 30);
        assert_eq!(rig.serve(&joined(&whole, 1, 20)), [72, 0, 0, 0], "{groups:?}");
        // A template leaves the last tokens of the prompt out of the history, and the reasoning.
        let rewritten = joined(&prompt[..39], (prompt[39] + 1) % 7, 20);
        let resumed = if groups.state_blocks > 0 { 32 } else { 36 };
        assert_eq!(rig.serve(&rewritten), [resumed, 0, 0, 0], "{groups:?}");
    }
}

#[test]
fn a_prefix_that_two_prompts_share_is_kept_for_the_third() {
    for groups in [WINDOW, STATE, ALL_GROUPS] {
        // The pool is too small to keep the rows that leave a window, and the host takes the rest.
        let mut rig = single(groups, [groups.blocks_for(26) as u32, 500, 0]);
        let hits =
            [1, 2, 3].map(|seed| rig.serve(&joined(&text(0, 40), seed, 60)).iter().sum::<usize>());
        assert_eq!(hits, [0, 0, 40], "{groups:?}");
    }
}

#[test]
fn rows_that_left_the_window_give_hits_until_their_blocks_are_needed() {
    let mut rig = single(WINDOW, [200, 100, 0]);
    rig.serve(&joined(&text(0, 40), 1, 60));
    // The full blocks and the tails at the end of the prompt, and no others.
    assert_eq!(rig.scheduler.cache().occupancy(FIRST, Tier::Host).cached, 25 + 4 * 2);
    assert_eq!(rig.serve(&joined(&text(0, 40), 2, 60)), [40, 0, 0, 0]);

    // Two more prompts have room only if they take those blocks, and not the first one's tail.
    let mut rig = single(WINDOW, [110, 0, 0]);
    let prompts = [0, 1, 2].map(|seed| text(seed, 100));
    prompts.iter().for_each(|prompt| _ = rig.serve(prompt));
    assert_eq!(rig.serve(&joined(&prompts[0], 0, 9)), [100, 0, 0, 0]);
}

#[test]
fn prompts_that_arrive_together_compute_what_they_share_once() {
    for groups in HYBRIDS {
        let mut rig = single(groups, [400, 0, 0]);
        (1..4).for_each(|seed| rig.add(seed.into(), &joined(&text(0, 40), seed, 30), 3));
        rig.drain(2);
        assert_eq!(rig.computed_tokens[0], 40 + 3 * 32, "{groups:?}");
    }
}

#[test]
fn a_conversation_returns_from_each_tier_under_each_write_policy() {
    for groups in HYBRIDS {
        for write in [WritePolicy::Through, WritePolicy::Back] {
            for (tier, [host, disk]) in [(Tier::Host, [400, 0]), (Tier::Disk, [0, 400])] {
                let mut strategy = Strategy::default();
                strategy.cache.write = write;
                let device = groups.blocks_for(22) as u32;
                let mut rig = cluster(groups, &[Role::Both], [device, host, disk], strategy);
                let whole = answer(&mut rig, &text(0, 50), 11);
                (1..6).for_each(|seed| _ = rig.serve(&text(seed, 80)));
                let hits = rig.serve(&joined(&whole, 1, 20));
                assert_eq!(hits[tier as usize], 60, "{groups:?} {write:?} {hits:?}");
            }
        }
    }
}

#[test]
fn a_checkpoint_that_fails_to_load_gives_way_to_an_earlier_one() {
    let mut rig = single(STATE, [60, 400, 0]);
    let whole = answer(&mut rig, &text(0, 50), 11);
    rig.hint(Hint::Demote, &whole);
    rig.drain(1);
    assert_eq!(rig.lookup(&whole), [0, 60, 0, 0]);

    let next = joined(&whole, 1, 20);
    rig.add(1, &next, 2);
    let blocks = rig.copying[0].blocks.len();
    rig.finish_copy(0, blocks - 1);
    rig.drain(2);
    assert_eq!(rig.outcome(1).cached_tokens, Some(40));
    assert_eq!(rig.outcome(1).tokens, expected(&next, &Stopping::after(2)));
}

#[test]
fn hints_move_and_hold_whole_resume_sets() {
    for groups in HYBRIDS {
        let mut rig = single(groups, [200, 400, 0]);
        let whole = answer(&mut rig, &text(0, 50), 11);
        rig.hint(Hint::Demote, &whole);
        rig.drain(1);
        assert_eq!(rig.lookup(&whole), [0, 60, 0, 0], "{groups:?}");
        let id = rig.hint(Hint::Prefetch(Duration::from_secs(9)), &whole);
        rig.drain(1);
        assert_eq!(rig.log.last().unwrap().1, Command::HintDone { id, held: Ok(15) });
        assert_eq!(rig.held_blocks(), groups.resume_blocks(15).iter().sum::<usize>());
        assert_eq!(rig.serve(&joined(&whole, 1, 20)), [60, 0, 0, 0]);
    }
}

#[test]
fn a_preempted_request_resumes_near_where_it_was() {
    for groups in [WINDOW, STATE, ALL_GROUPS] {
        let mut rig = single(groups, [groups.blocks_for(20) as u32 + 6, 400, 0]);
        let prompts = [text(0, 4), text(1, 4)];
        (0..2).for_each(|id| rig.add(id, &prompts[id as usize], 70));
        rig.drain(1);
        let preemptions = rig.scheduler.stats().preemptions as usize;
        assert!(preemptions > 0, "{groups:?}");
        assert!(rig.computed_tokens[0] <= 2 * 73 + 4 * preemptions, "{groups:?}");
    }
}

#[test]
fn a_waiting_request_starts_once_a_prefill_has_left_its_window_blocks() {
    // The first holds 4 + 8 blocks for its prompt and 4 + 4 after it, and the second needs 6.
    let mut rig = single(WINDOW, [17, 0, 0]);
    rig.add(0, &text(0, 15), 9);
    rig.add(1, &text(1, 8), 1);
    while rig.outcomes.get(&RequestId(1)).is_none_or(|it| it.finish.is_none()) {
        rig.schedule(FIRST);
        rig.complete(FIRST);
    }
    assert_eq!(rig.outcome(0).finish, None);
}

#[test]
fn a_checkpoint_is_not_written_for_a_prompt_that_is_quicker_to_compute() {
    let groups = CacheGroups { state_blocks: 40, ..STATE };
    let mut rig = single(groups, [600, 900, 0]);
    rig.copy_time = Duration::from_millis(1);
    let stored = [(0, 16), (1, 16), (2, 180)].map(|(id, len)| {
        rig.add(id, &text(id as u32, len), 1);
        while rig.schedule(FIRST).is_some() {
            rig.wait(Duration::from_millis(16));
            rig.complete(FIRST);
        }
        let blocks = rig.copying.iter().map(|transfer| transfer.blocks.len()).sum::<usize>();
        rig.drain(1);
        blocks
    });
    // A row takes 4 ms to compute. The first write measures the tier.
    assert_eq!(stored, [2 + 40, 0, 43 + 40]);
}

#[test]
fn every_kind_of_handoff_moves_the_tail_and_the_checkpoint() {
    for groups in HYBRIDS {
        for handoff in [Handoff::Pull, Handoff::Push, Handoff::Layerwise] {
            let strategy = Strategy { handoff, min_prefill_tokens: 0, ..Strategy::default() };
            let mut rig = cluster(groups, &[Role::Prefill, Role::Decode], [90, 0, 0], strategy);
            answer(&mut rig, &text(0, 70), 5);
            assert_eq!(rig.computed_tokens, [70, 10 + 4], "{groups:?} {handoff:?}");
            let handed = rig.transfers().filter(|it| it.purpose == Purpose::Handoff);
            let blocks: usize = handed.map(|it| it.blocks.len()).sum();
            assert_eq!(blocks, groups.resume_blocks(15).iter().sum::<usize>());
        }
    }
}

#[test]
fn a_handoff_without_its_checkpoint_costs_a_recompute() {
    let strategy = Strategy { min_prefill_tokens: 0, ..Strategy::default() };
    let mut rig = cluster(STATE, &[Role::Prefill, Role::Decode], [90, 0, 0], strategy);
    let prompt = text(0, 70);
    rig.add(0, &prompt, 5);
    rig.run_steps(2);
    assert_eq!(rig.copying[0].from, Place::Device(FIRST));
    rig.finish_copy(0, 16);
    rig.drain(2);
    assert_eq!(rig.computed_tokens, [70, 74]);
    assert_eq!(rig.outcome(0).tokens, expected(&prompt, &Stopping::after(5)));
}

#[test]
fn fast_forwarding_leaves_the_cache_as_real_steps_do() {
    for groups in HYBRIDS {
        let prompt = text(0, 30);
        let mut real = single(groups, [50, 400, 0]);
        let whole = answer(&mut real, &prompt, 61);

        let mut simulated = single(groups, [50, 400, 0]);
        let hashes = content(&whole, 4).block_hashes().to_vec();
        let request = Request {
            id: RequestId(0),
            parent: None,
            content: Content::from_block_hashes(30, hashes),
            sampling: Arc::default(),
            stopping: Stopping::after(61),
        };
        let (core, mut steps) = (&mut simulated.scheduler, 0);
        core.add(request).unwrap();
        while let Some(batch) = core.schedule(FIRST) {
            core.fast_forward(FIRST, 100);
            let sampled = Some(SampledToken { token: 0, logprobs: None });
            let sampled = sampled.filter(|_| batch.chunks[0].sample.is_some());
            core.complete(FIRST, vec![ChunkOutput { sampled, ..ChunkOutput::default() }]);
            core.audit().unwrap();
            steps += 1;
        }
        assert_eq!(steps, 3);
        for tier in [Tier::Device, Tier::Host] {
            let [real, simulated] =
                [&real, &simulated].map(|rig| rig.scheduler.cache().occupancy(FIRST, tier));
            assert_eq!(real.total() - real.free, simulated.total() - simulated.free, "{groups:?}");
        }
        assert_eq!(simulated.lookup(&whole), [88, 0, 0, 0]);
    }
}
