//! What only a simulation asks for: steps that stand for several, and steps that admit no one.

use terrace_scheduler::{
    Batch, ChunkOutput, Content, Event, Request, RequestId, SampledToken, Scheduler, Stopping,
};

use crate::rig::{FIRST, limits};

fn add(scheduler: &mut Scheduler, id: u64, prompt: usize, output: usize) {
    let (content, stopping) =
        (Content::from_block_hashes(prompt, Vec::new()), Stopping::after(output));
    let request = Request {
        id: RequestId(id),
        parent: None,
        content,
        sampling: Default::default(),
        stopping,
    };
    scheduler.add(request).unwrap();
}

fn complete(scheduler: &mut Scheduler, batch: &Batch) {
    let sampled = Some(SampledToken { token: 0, logprobs: None });
    let output = ChunkOutput { sampled, ..ChunkOutput::default() };
    scheduler.complete(FIRST, vec![output; batch.chunks.len()]);
    assert_eq!(scheduler.audit(), Ok(()));
}

/// A scheduler whose requests of 4 tokens have each had their first token.
fn decoding(blocks: u32, outputs: &[usize]) -> Scheduler {
    let mut scheduler = Scheduler::new(limits(4, blocks));
    (0..).zip(outputs).for_each(|(id, &output)| add(&mut scheduler, id, 4, output));
    let prefill = scheduler.schedule(FIRST).unwrap();
    assert_eq!(scheduler.steady_tokens(FIRST), 0);
    complete(&mut scheduler, &prefill);
    scheduler
}

#[test]
fn fast_forwarding_ends_each_request_at_its_own_length() {
    let mut scheduler = decoding(32, &[10, 30]);
    let step = scheduler.schedule(FIRST).unwrap();
    assert_eq!(scheduler.steady_tokens(FIRST), 8);
    scheduler.fast_forward(FIRST, 20);
    complete(&mut scheduler, &step);
    let ended = scheduler.events().filter(|(_, event)| matches!(event, Event::Finished(_)));
    assert_eq!(ended.map(|(id, _)| id.0).collect::<Vec<_>>(), [0]);
    assert_eq!(scheduler.schedule(FIRST).unwrap().chunks[0].start, 4 + 21);
    assert_eq!(scheduler.steady_tokens(FIRST), 30 - 23);
}

#[test]
fn fast_forwarding_takes_the_blocks_that_are_free_and_preempts_no_one() {
    let mut scheduler = decoding(6, &[20, 20]);
    let step = scheduler.schedule(FIRST).unwrap();
    assert_eq!(scheduler.steady_tokens(FIRST), 4);
    scheduler.fast_forward(FIRST, 18);
    complete(&mut scheduler, &step);
    let stats = scheduler.stats();
    assert_eq!((stats.blocks.held, stats.running, stats.preemptions), (6, 2, 0));
}

#[test]
fn a_step_for_the_running_leaves_the_queue_alone() {
    let mut scheduler = decoding(32, &[10]);
    add(&mut scheduler, 1, 4, 10);
    let step = scheduler.schedule_running(FIRST).unwrap();
    assert_eq!((step.chunks.len(), scheduler.stats().waiting), (1, 1));
    complete(&mut scheduler, &step);
    assert_eq!(scheduler.schedule(FIRST).unwrap().chunks.len(), 2);
}
