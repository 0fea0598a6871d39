//! Steps that verify drafts. The random runs in `properties` and `faults` have them too.

use std::sync::Arc;

use terrace_kvcache::CacheGroups;
use terrace_scheduler::{
    Chunk, Config, Limits, Proposer, RequestId, Sampling, Speculation, Stopping, Strategy,
    TokenMask,
};

use crate::rig::{FIRST, Rig, limits};
use crate::toy::{HYBRIDS, STATE, expected};

const fn fixed(proposer: Proposer, max_draft: usize) -> Option<Speculation> {
    Some(Speculation { proposer, max_draft, fixed_length: true })
}

/// Drafts that the toy mostly rejects, and those of the rig, which it mostly accepts.
pub(crate) const LOOKUP: Option<Speculation> = fixed(Proposer::Ngram { min: 1, max: 3 }, 3);
pub(crate) const GUESSES: Option<Speculation> =
    fixed(Proposer::Backend { cost: 0.1, max_len: 200 }, 5);

fn rig(limits: Limits, speculation: Option<Speculation>) -> Rig {
    Rig::with(Config::from(limits).ranks, Strategy { speculation, ..Strategy::default() })
}

fn only_chunk(rig: &mut Rig) -> Chunk {
    let [chunk] = rig.schedule(FIRST).unwrap().chunks.try_into().unwrap();
    assert!(rig.schedule(FIRST).is_none(), "a step was scheduled ahead of a draft");
    rig.complete(FIRST);
    chunk
}

#[test]
fn a_step_yields_the_accepted_tokens_and_one_more() {
    let mut rig = rig(limits(4, 32), GUESSES);
    rig.wrong_guesses = |position| position == 12;
    rig.add(0, &[1, 2, 3], 14);
    let mut step = || (only_chunk(&mut rig), rig.outcome(0).tokens.len());
    let steps = [step(), step(), step(), step()].map(|(it, tokens)| (it.start, it.len, tokens));
    assert_eq!(steps, [(0, 3, 1), (3, 6, 7), (9, 6, 10), (12, 4, 14)]);
    assert_eq!(rig.outcome(0).tokens, expected(&[1, 2, 3], &Stopping::after(14)));
    let stats = rig.scheduler.draft_stats();
    assert_eq!((stats.drafts, stats.draft_tokens, stats.accepted_tokens()), (3, 13, 10));
    assert_eq!(stats.accepted_at[..6], [3, 3, 2, 1, 1, 0]);
}

#[test]
fn a_block_is_cached_only_once_all_its_tokens_are_accepted() {
    let (prompt, mut rig) = ([1, 2, 3, 4, 5], rig(limits(4, 32), GUESSES));
    let text = [&prompt[..], &expected(&prompt, &Stopping::after(20))].concat();
    rig.wrong_guesses = |position| position == 7;
    rig.add(0, &prompt, 20);
    only_chunk(&mut rig);
    let terrace_scheduler::Input::Tokens(input) = only_chunk(&mut rig).input else { panic!() };
    // The second block has been written to its end, but its last keys are of another token.
    assert_eq!(rig.lookup(&[&prompt[..], &input].concat())[0], 4);
    assert_eq!(rig.lookup(&text)[0], 4);
    only_chunk(&mut rig);
    assert_eq!(rig.lookup(&text)[0], 12);
}

#[test]
fn a_state_goes_back_to_the_known_tokens_or_to_before_a_checkpoint() {
    let limits = Limits { groups: STATE, max_num_batched_tokens: 32, ..limits(16, 32) };
    let mut rig = rig(limits, GUESSES);
    rig.wrong_guesses = |position| position == 6 || position == 17;
    rig.add(0, &[1, 2, 3], 30);
    let steps: [_; 7] = std::array::from_fn(|_| only_chunk(&mut rig));
    let steps = steps.map(|chunk| (chunk.start, chunk.len - chunk.draft_len(), chunk.draft_len()));
    let right = [(0, 3, 0), (3, 1, 5), (4, 3, 5), (12, 1, 5), (12, 6, 0), (18, 1, 5), (24, 1, 5)];
    assert_eq!(steps, right);
}

#[test]
fn the_next_turn_resumes_after_an_answer_that_was_drafted() {
    for groups in [CacheGroups::FULL].into_iter().chain(HYBRIDS) {
        for tokens in 10..40 {
            let mut rig = rig(Limits { groups, ..limits(8, 64) }, GUESSES);
            let prompt = [1, 2, 3, 4, 5, 6, 1, 2, 3, tokens as u32 % 7];
            rig.add(0, &prompt, tokens);
            rig.drain(2);
            assert!(rig.scheduler.draft_stats().accepted_tokens() > 0);
            let next = [&prompt[..], &rig.outcome(0).tokens, &[0; 9]].concat();
            assert_eq!(rig.serve(&next)[0], (9 + tokens) / 8 * 8, "{groups:?}, {tokens}");
        }
    }
}

#[test]
fn a_draft_takes_only_the_blocks_that_are_free() {
    let mut rig = rig(limits(4, 4), GUESSES);
    rig.add(0, &[1, 2, 3, 4, 5], 9);
    rig.add(1, &[6, 5, 4, 3, 2], 9);
    rig.schedule(FIRST);
    rig.complete(FIRST);
    let drafts: Vec<_> = rig.schedule(FIRST).unwrap().chunks.iter().map(Chunk::draft_len).collect();
    assert_eq!((drafts, rig.scheduler.stats().preemptions), (vec![2, 2], 0));
}

#[test]
fn under_structured_output_a_draft_goes_as_far_as_its_masks() {
    let stopping = Stopping { max_tokens: 60, min_tokens: 60, stop_tokens: vec![0, 1, 2, 3] };
    let mask = Arc::new(TokenMask::banning(&stopping.stop_tokens));
    for groups in [CacheGroups::FULL, STATE] {
        let mut rig = rig(Limits { groups, ..limits(16, 32) }, LOOKUP);
        let mut request = rig.request(0, &[4, 5, 6], stopping.clone());
        request.stopping = Stopping::after(60);
        request.sampling =
            Arc::new(Sampling { first_mask: Some(mask.clone()), ..Sampling::default() });
        rig.scheduler.add(request).unwrap();
        only_chunk(&mut rig);
        while rig.outcome(0).finish.is_none() {
            let mut draft = rig.scheduler.likely_draft(RequestId(0));
            draft.truncate(2);
            rig.scheduler.set_masks(RequestId(0), &vec![mask.clone(); 1 + draft.len()]);
            let chunk = only_chunk(&mut rig);
            let terrace_scheduler::Input::Tokens(input) = &chunk.input else { panic!() };
            assert!(input.ends_with(&draft[..chunk.draft_len()]));
        }
        assert_eq!(rig.outcome(0).tokens, expected(&[4, 5, 6], &stopping));
        assert!(rig.scheduler.draft_stats().accepted_at[1] > 0);
    }
}
