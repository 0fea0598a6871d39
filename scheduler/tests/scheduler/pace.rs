//! Steps that are sized by time, on made-up devices in virtual time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use terrace_kvcache::CacheGroups;
use terrace_scheduler::{
    Batch, CPU_BATCHED_TOKENS, CPU_MAX_STEP, ChunkOutput, Config, Content, Event, Limits, Request,
    RequestId, SampledToken, Scheduler, Stopping,
};

use crate::rig::FIRST;

/// The scheduler is told none of this.
#[derive(Clone, Copy, Debug)]
struct Device {
    token_ms: f64,
    /// A step's fixed cost, in tokens.
    fixed: f64,
    /// The context at which a token takes twice as long as with none.
    doubling: f64,
}

/// Two cores with a small model.
const SMALL: Device = Device { token_ms: 1.9, fixed: 9.0, doubling: 5000.0 };
/// The same with four-bit weights, which make attention relatively dear.
const FOUR_BIT: Device = Device { token_ms: 0.4, fixed: 8.0, doubling: 900.0 };
/// Two cores with a large model.
const SLOW: Device = Device { token_ms: 40.0, fixed: 8.0, doubling: 27_000.0 };
/// Many cores, which get through the whole prompt in half a second.
const FAST: Device = Device { token_ms: 0.06, fixed: 40.0, doubling: 3000.0 };
const DEVICES: [Device; 4] = [SMALL, FOUR_BIT, SLOW, FAST];

/// A request's arrival in seconds, its prompt and its output.
type Arrival = (f64, usize, usize);

struct Run {
    /// The time of each token of each request.
    tokens: BTreeMap<u64, Vec<f64>>,
    /// The length of each chunk of each step.
    steps: Vec<Vec<usize>>,
    end: f64,
}

impl Run {
    fn first_token(&self, id: u64) -> f64 {
        self.tokens[&id][0]
    }

    fn gaps(&self, id: u64) -> impl Iterator<Item = f64> {
        self.tokens[&id].windows(2).map(|pair| pair[1] - pair[0])
    }

    fn longest_gap(&self, id: u64) -> f64 {
        self.gaps(id).fold(0.0, f64::max)
    }
}

impl Device {
    fn seconds(&self, batch: &Batch) -> f64 {
        let work = batch.chunks.iter().map(|chunk| {
            let keys = chunk.start as f64 + chunk.len as f64 / 2.0;
            chunk.len as f64 * (1.0 + keys / self.doubling)
        });
        (self.fixed + work.sum::<f64>()) * self.token_ms / 1e3
    }

    fn paced(&self, arrivals: &[Arrival]) -> Run {
        // Steps vary by a tenth either way, and the first is slow.
        let mut rng = StdRng::seed_from_u64(0);
        self.run(Some(CPU_MAX_STEP), arrivals, |step| match step {
            0 => 1.2,
            _ => rng.random_range(0.9..1.1),
        })
    }

    fn run(
        &self,
        max_step: Option<Duration>,
        arrivals: &[Arrival],
        mut slowdown: impl FnMut(usize) -> f64,
    ) -> Run {
        let mut config = Config::from(Limits {
            block_size: 16,
            groups: CacheGroups::FULL,
            device_blocks: 8192,
            max_model_len: 1 << 16,
            max_num_seqs: 64,
            max_num_batched_tokens: CPU_BATCHED_TOKENS,
            max_queued: 4096,
        });
        config.strategy.max_step = max_step;
        let mut scheduler = Scheduler::new(config);
        let mut coming: VecDeque<_> = (0..).zip(arrivals).collect();
        let mut run = Run { tokens: BTreeMap::new(), steps: Vec::new(), end: 0.0 };
        loop {
            while let Some((id, &(_, prompt, output))) = coming.pop_front_if(|a| a.1.0 <= run.end) {
                let (id, content) = (RequestId(id), Content::from_block_hashes(prompt, Vec::new()));
                let (sampling, stopping) = (Default::default(), Stopping::after(output));
                scheduler.add(Request { id, parent: None, content, sampling, stopping }).unwrap();
            }
            let Some(batch) = scheduler.schedule(FIRST) else {
                let Some((_, next)) = coming.front() else { break };
                run.end = next.0;
                scheduler.set_time(Duration::from_secs_f64(run.end));
                continue;
            };
            assert!(batch.tokens() <= CPU_BATCHED_TOKENS);
            run.end += self.seconds(&batch) * slowdown(run.steps.len());
            run.steps.push(batch.chunks.iter().map(|chunk| chunk.len).collect());
            let outputs = batch.chunks.iter().map(|chunk| ChunkOutput {
                sampled: chunk.sample.as_ref().map(|_| SampledToken { token: 0, logprobs: None }),
                ..ChunkOutput::default()
            });
            scheduler.set_time(Duration::from_secs_f64(run.end));
            scheduler.complete(FIRST, outputs.collect());
            for (id, _) in scheduler.events().filter(|(_, event)| matches!(event, Event::Token(_)))
            {
                run.tokens.entry(id.0).or_default().push(run.end);
            }
        }
        assert!(scheduler.is_idle());
        run
    }
}

#[test]
fn a_short_request_waits_at_most_15_percent_of_a_long_prefill_whenever_it_arrives() {
    for device in DEVICES {
        let prefill = device.paced(&[(0.0, 4000, 1)]).end;
        let waits = (0..200).map(|moment| {
            let at = prefill * (f64::from(moment) + 0.01) / 200.0;
            device.paced(&[(0.0, 4000, 1), (at, 32, 1)]).first_token(1) - at
        });
        let worst = waits.fold(0.0, f64::max) / prefill;
        assert!(worst <= 0.15, "{device:?}: {worst}");
    }
}

#[test]
fn a_short_request_also_passes_the_long_ones_that_wait() {
    let prefill = SMALL.paced(&[(0.0, 4000, 1)]).end;
    for at in (1..100).map(|moment| 2.0 * prefill * f64::from(moment) / 100.0) {
        let run = SMALL.paced(&[(0.0, 4000, 1), (0.0, 4000, 1), (0.0, 4000, 1), (at, 32, 1)]);
        assert!(run.first_token(3) - at <= 0.15 * prefill, "at {at}");
        assert!([0, 1, 2].map(|id| run.first_token(id)).is_sorted());
    }
}

#[test]
fn a_long_prompt_opens_no_long_gap_in_a_stream_early_or_late() {
    for device in [SMALL, FOUR_BIT, FAST] {
        // A prompt of one token leaves the least to learn the speed from.
        for first in [1, 20] {
            let run = device.paced(&[(0.0, first, 2000), (0.1, 16_000, 1)]);
            assert!(run.first_token(1) < *run.tokens[&0].last().unwrap());
            let gap = run.longest_gap(0);
            assert!(gap < 1.4 * CPU_MAX_STEP.as_secs_f64(), "{device:?}: {gap}");
        }
    }
}

#[test]
fn a_device_that_cannot_keep_the_time_still_takes_steps_that_are_worth_their_fixed_cost() {
    let arrivals = [(0.0, 20, 400), (5.0, 3000, 1)];
    let (paced, plain) = (SLOW.paced(&arrivals), SLOW.run(None, &arrivals, |_| 1.0));
    assert!(paced.longest_gap(0) < plain.longest_gap(0) / 8.0, "{}", paced.longest_gap(0));
    assert!(paced.first_token(1) < 1.6 * plain.first_token(1));
    assert!(paced.end < 1.02 * plain.end);
}

#[test]
fn steps_follow_a_machine_that_slows_down_and_shrug_off_one_stall() {
    let arrivals = [(0.0, 20, 1000), (0.1, 16_000, 1)];
    let slowed = SMALL.run(Some(CPU_MAX_STEP), &arrivals, |step| if step < 20 { 1.0 } else { 2.0 });
    let gap = slowed.gaps(0).skip(35).fold(0.0, f64::max);
    assert!(gap < 1.2 * CPU_MAX_STEP.as_secs_f64(), "{gap}");

    let [stalled, steady] = [1000.0, 1.0].map(|stall| {
        SMALL.run(Some(CPU_MAX_STEP), &arrivals, |step| if step == 20 { stall } else { 1.0 })
    });
    let prefill_steps = |run: &Run| run.steps.iter().filter(|step| step.len() == 2).count();
    assert!(prefill_steps(&stalled) < prefill_steps(&steady) * 11 / 10);
}

#[test]
fn throughput_stays_what_it_is_with_full_steps() {
    let mixed: Vec<_> = (0..64).map(|index| (0.0, 20 + index * 137 % 900, 1)).collect();
    let loads: [&[Arrival]; 5] =
        [&[(0.0, 512, 1)], &[(0.0, 4000, 1)], &[(0.0, 512, 1); 16], &[(0.0, 512, 128); 16], &mixed];
    for device in [SMALL, FOUR_BIT, SLOW] {
        for (index, load) in loads.into_iter().enumerate() {
            let [paced, plain] = [Some(CPU_MAX_STEP), None].map(|t| device.run(t, load, |_| 1.0));
            let ratio = paced.end / plain.end;
            // Short gaps have a price where a full step takes 20 s and prompts arrive among streams.
            let most = if device.token_ms == SLOW.token_ms && index == 3 { 1.06 } else { 1.02 };
            assert!(ratio < most, "{device:?}, load {index}: {ratio}");
        }
    }
    assert_eq!(SLOW.paced(&[(0.0, 512, 1); 2]).steps, [[512], [512]]);
}

#[test]
fn a_flood_of_short_prompts_starves_neither_a_running_long_one_nor_a_waiting_one() {
    let prefill = SMALL.paced(&[(0.0, 4000, 1)]).end;
    // The short ones alone are more than the device can do.
    let flood = (0..2000).map(|index| (0.1 * f64::from(index), 64, 1));
    let arrivals: Vec<_> = [(0.0, 4000, 1); 2].into_iter().chain(flood).collect();
    let run = SMALL.paced(&arrivals);
    assert!(run.first_token(1) < 2.0 * 6.0 * prefill, "{}", run.first_token(1) / prefill);
    assert!(run.first_token(2) < 0.15 * prefill);
}

#[test]
fn without_a_step_time_the_oldest_prompt_takes_the_whole_budget() {
    let run = SMALL.run(None, &[(0.0, 1100, 1), (0.1, 32, 1)], |_| 1.0);
    assert_eq!(run.steps, [&[512][..], &[512], &[76, 32]]);
}
