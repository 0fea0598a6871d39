//! Each rule of the scheduler, shown on a small case.

use terrace_kvcache::BlockHash;
use terrace_scheduler::{
    Content, FinishReason, Input, Limits, Refusal, Request, RequestPart, Stopping,
};

use crate::rig::{FIRST, Rig, limits};
use crate::toy::expected;

#[test]
fn a_long_prompt_is_chunked_around_a_running_decode() {
    let mut rig = Rig::new(limits(4, 32));
    rig.add(0, &[1; 3], 10);
    rig.add(1, &[2; 40], 1);
    let mut steps = Vec::new();
    for _ in 0..3 {
        steps.push(rig.schedule(FIRST).unwrap().chunks.iter().map(|c| c.len).collect::<Vec<_>>());
        rig.complete(FIRST);
    }
    assert_eq!(steps, [[3, 13], [1, 15], [1, 12]]);
}

#[test]
fn a_second_turn_reuses_the_prompt_and_the_answer() {
    let mut rig = Rig::new(limits(4, 32));
    rig.add(0, &[1; 6], 7);
    rig.drain(1);
    rig.add(1, &[&[1; 6][..], &rig.outcome(0).tokens, &[5, 5]].concat(), 1);
    rig.drain(1);
    assert_eq!(rig.outcome(1).cached_tokens, Some(12));
}

#[test]
fn a_fully_cached_prompt_still_computes_its_last_block() {
    let mut rig = Rig::new(limits(4, 32));
    for id in 0..2 {
        rig.add(id, &[1; 8], 2);
        rig.drain(1);
    }
    assert_eq!(rig.outcome(1).cached_tokens, Some(4));
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut rig = Rig::new(limits(4, 32));
    (0..3).for_each(|id| rig.add(id, &[1; 41], 1));
    rig.drain(2);
    assert_eq!(rig.computed_tokens[0], 41 + 1 + 1);
}

#[test]
fn the_youngest_is_preempted_and_both_finish() {
    for depth in [1, 2] {
        let mut rig = Rig::new(limits(4, 6));
        rig.add(0, &[1; 4], 20);
        rig.add(1, &[2; 4], 20);
        rig.drain(depth);
        assert_eq!(rig.scheduler.stats().preemptions, 1);
        assert_eq!(rig.outcome(1).tokens, expected(&[2; 4], &Stopping::after(20)));
    }
}

#[test]
fn the_next_step_is_scheduled_before_its_token_is_known() {
    let mut rig = Rig::new(limits(4, 8));
    let first = expected(&[1; 4], &Stopping::after(1));
    let stopping = Stopping { stop_tokens: first.clone(), ..Stopping::after(9) };
    let request = rig.request(0, &[1; 4], stopping);
    rig.scheduler.add(request).unwrap();
    rig.schedule(FIRST).unwrap();
    assert_eq!(rig.schedule(FIRST).unwrap().chunks[0].input, Input::Sampled);
    assert!(rig.schedule(FIRST).is_none());

    rig.complete(FIRST);
    assert_eq!(rig.outcome(0).finish, Some(FinishReason::Stop));
    assert_eq!(rig.scheduler.stats().blocks.held, 2, "the late step still writes to them");
    rig.drain(2);
    assert_eq!(rig.outcome(0).tokens, first);
}

#[test]
fn cancelling_while_queued_prefilling_or_decoding_returns_every_block() {
    for steps in [0, 1, 4] {
        let mut rig = Rig::new(limits(4, 32));
        rig.add(0, &[1; 40], 50);
        for _ in 0..steps {
            rig.complete(FIRST);
            rig.schedule(FIRST).unwrap();
        }
        rig.cancel(0);
        assert!(rig.schedule(FIRST).is_none());
        rig.drain(2);
        assert_eq!(rig.outcome(0).finish, Some(FinishReason::Cancelled));
        assert_eq!(rig.held_blocks(), 0);
    }
}

#[test]
fn a_request_that_can_never_finish_is_refused() {
    let mut rig = Rig::new(limits(4, 4));
    let mut add = |len, max_tokens| {
        let request = rig.request(0, &vec![1; len], Stopping::after(max_tokens));
        rig.scheduler.add(request)
    };
    assert_eq!(add(0, 1), Err(Refusal::Empty));
    assert_eq!(add(200, 1), Err(Refusal::PromptTooLong { prompt: 200, context: 200 }));
    assert!(matches!(add(1, usize::MAX), Err(Refusal::OutputTooLong { .. })));
    assert_eq!(add(10, 8), Err(Refusal::CacheTooSmall { prompt: 10, output: 8, capacity: 16 }));
    assert_eq!(add(10, 7), Ok(()));
    assert_eq!(add(10, 7), Err(Refusal::DuplicateId));
    rig.drain(1);
}

#[test]
fn the_queue_is_bounded() {
    let mut rig = Rig::new(Limits { max_num_seqs: 1, max_queued: 1, ..limits(4, 8) });
    (0..2).for_each(|id| rig.add(id, &[1], 1));
    let third = rig.request(2, &[1], Stopping::after(1));
    assert_eq!(rig.scheduler.add(third), Err(Refusal::QueueFull { limit: 1 }));
}

#[test]
fn requests_without_tokens_share_blocks_by_hash() {
    let mut rig = Rig::new(limits(4, 32));
    for (id, hashes) in [(0, [1, 2, 3]), (1, [1, 2, 9])] {
        let hashes = hashes.map(|hash| BlockHash::from_bytes([hash; 32])).to_vec();
        let content = Content::from_block_hashes(14, hashes);
        let request = Request { content, ..rig.request(id, &[], Stopping::after(5)) };
        rig.scheduler.add(request).unwrap();
        rig.drain(2);
    }
    assert_eq!(rig.outcome(1).cached_tokens, Some(8));
    assert_eq!(rig.outcome(1).tokens.len(), 5);
}

#[test]
fn cancelling_the_head_of_the_queue_lets_the_next_request_start() {
    let mut rig = Rig::new(limits(4, 8));
    let leased = rig.request(0, &[1; 16], Stopping::after(1));
    rig.scheduler.add_part(leased, RequestPart::Prefill).unwrap();
    rig.drain(1);
    rig.add(1, &[2; 30], 1);
    rig.add(2, &[3; 4], 1);
    rig.run_steps(1);
    rig.cancel(1);
    rig.drain(1);
    assert_eq!(rig.outcome(2).finish, Some(FinishReason::Length));
}
