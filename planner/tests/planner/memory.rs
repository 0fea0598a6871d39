//! More memory never hurts, and no policy beats the oracle, over seeded workloads and tier shapes.
//! `TERRACE_TIER_SEEDS=500` runs more of them.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use terrace_kvcache::{Eviction, Size, WritePolicy};
use terrace_loadgen::load::Load;
use terrace_loadgen::report::Outcome;
use terrace_loadgen::workload::Workload;
use terrace_planner::sim::{Observer, WhatIf, simulate_what_if};
use terrace_scheduler::Prefetch;
use terrace_timing::Deployment;
use terrace_traces::synth::{Kind, Synth};

use crate::{Rig, closed, one, split};

const REQUESTS: usize = 2000;
/// The requests before this one only fill the cache.
const WARM: usize = 500;
const BLOCK: u32 = 512;
const CONTEXT: u32 = 48_000;

/// The same requests count in every run of a workload.
#[derive(Clone, Copy, Debug, Default)]
struct Score {
    prompt_tokens: f64,
    cached_tokens: f64,
    ttft_s: f64,
}

impl Score {
    fn hits(&self) -> f64 {
        100.0 * self.cached_tokens / self.prompt_tokens
    }
}

impl Observer for Score {
    fn ended(&mut self, outcome: &Outcome) {
        if outcome.request >= WARM {
            self.prompt_tokens += f64::from(outcome.trace_input_tokens);
            self.cached_tokens += f64::from(outcome.cached_tokens.unwrap());
            self.ttft_s += (outcome.first_token.unwrap() - outcome.sent).as_secs_f64();
        }
    }
}

struct Case {
    rng: ChaCha8Rng,
    rig: Rig,
    workload: Workload,
    name: String,
    /// In tokens for each worker: the device, the host, the remote tier and the disk.
    sizes: [u64; 4],
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        // Each with the prompt tokens that a worker computes in a second.
        let machines = [
            ("h100", "Llama-3.1-8B", 1, 30e3),
            ("h200", "Llama-3.1-70B", 4, 15e3),
            ("gb300", "Llama-3.1-70B", 2, 25e3),
            ("h200", "gpt-oss-120b", 2, 40e3),
            ("gb300", "Qwen3.5-397B-A17B", 4, 30e3),
        ];
        let (hardware, model, tp, speed) = *machines.choose(&mut rng).unwrap();
        let (agent, chat) = (Synth::new(Kind::Agent), Synth::new(Kind::Chat));
        let shapes = [
            ("agent", Synth { think_s: 20.0, message_tokens: 1500, ..agent }),
            ("chat", Synth { think_s: 40.0, message_tokens: 2000, system_tokens: 1024, ..chat }),
            ("rag", Synth { document_tokens: 8192, ..Synth::new(Kind::Rag) }),
            ("no reuse", Synth { turns: 1.0, message_tokens: 6000, ..chat }),
        ];
        let (kind, shape) = shapes.choose(&mut rng).unwrap().clone();
        let shape =
            Synth { requests: REQUESTS, block_size: BLOCK, context: CONTEXT, seed, ..shape };
        let shape = Synth { output_tokens: 40, ..shape };
        let prompts = shape.generate().unwrap();
        let tokens: f64 = prompts.requests().iter().map(|it| f64::from(it.input_tokens)).sum();
        let (workers, load) = (rng.random_range(1..=3), rng.random_range(0.2..0.7));
        let rate = load * workers as f64 * speed * REQUESTS as f64 / tokens;
        let workload = Load::default().workload(Synth { rate, ..shape }.generate().unwrap());

        let pools = if seed % 4 == 3 && workers == 1 { split(tp) } else { one(workers, tp) };
        let mut rig = Rig::new(hardware, model, pools);
        (rig.options.block_size, rig.options.quant) = (BLOCK as usize, None);
        rig.options.max_model_len = Some(CONTEXT as usize + 1000);
        let device = rng.random_range(120_000..400_000);
        let mut size = |most: f64| match rng.random_bool(0.5) {
            true => (device as f64 * most * rng.random_range(-4.0..0.0_f64).exp2()) as u64,
            false => 0,
        };
        let sizes = [device, size(4.0), size(0.5) * u64::from(workers > 1), size(16.0)];
        let name = format!("seed {seed}, {kind} at {load:.2} on {workers} x {hardware} {model}");
        Self { rng, rig, workload: workload.unwrap(), name, sizes }
    }

    fn run(&self, rig: &Rig, sizes: [u64; 4], oracle: bool) -> Score {
        let mut options = rig.options.clone();
        [options.kv_device, options.kv_host, options.kv_remote, options.kv_disk] =
            sizes.map(|tokens| Some(Size::Tokens(tokens)));
        let deployment = Deployment::new(&rig.profile, &rig.model, options).unwrap();
        let (what_if, mut score) = (WhatIf { oracle, ..WhatIf::default() }, Score::default());
        simulate_what_if(&deployment, &self.workload, &rig.settings, &what_if, &mut score).unwrap();
        score
    }
}

/// Runs a check on each seed, which returns what it finds wrong.
fn for_all_seeds(check: impl Fn(Case) -> Vec<String> + Sync) {
    let seeds = std::env::var("TERRACE_TIER_SEEDS").map_or(12, |text| text.parse().unwrap());
    let faults: Vec<_> =
        (0..seeds).into_par_iter().flat_map(|seed| check(Case::new(seed))).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn adding_or_growing_a_tier_never_hurts() {
    for_all_seeds(|mut case| {
        let (before, mut faults) = (case.run(&case.rig, case.sizes, false), Vec::new());
        for tier in 0..4 {
            let mut sizes = case.sizes;
            // What a worker lends comes out of its device pool, of which it keeps half.
            let most = [1.0, 4.0, 0.5, 16.0][tier] * sizes[0] as f64;
            sizes[tier] += (most * case.rng.random_range(-4.0..0.0_f64).exp2()) as u64;
            sizes[2] = sizes[2].min(sizes[0] / 2);
            let after = case.run(&case.rig, sizes, false);
            let (hits, ttft) = (after.hits() - before.hits(), after.ttft_s / before.ttft_s);
            if hits < -1.0 || ttft > 1.03 {
                let change = format!("{:?} to {sizes:?}", case.sizes);
                faults.push(format!("{}, {change}: hits {hits:+.1}, TTFT x {ttft:.3}", case.name));
            }
        }
        faults
    });
}

/// The answers outgrow the device, so requests are preempted and their blocks offloaded.
#[test]
fn a_host_tier_does_not_slow_a_load_that_preempts() {
    for (requests, isl, osl) in [(300, 1000, 1000), (20, 20_000, 2000)] {
        let [without, with] = [0, 200_000].map(|host| {
            let rig = Rig::new("h100", "Llama-3.1-8B", one(1, 1)).with(|options| {
                [options.kv_device, options.kv_host] =
                    [250_000, host].map(|tokens| Some(Size::Tokens(tokens)));
                options.block_size = 16;
            });
            let simulation = rig.run(&closed(requests, requests, isl, osl));
            assert!(simulation.preemptions > 0);
            simulation.report.duration_s
        });
        assert!(with < 1.01 * without, "{isl}/{osl}: {with:.1} s against {without:.1} s");
    }
}

#[test]
fn no_policy_gets_more_hits_than_the_oracle() {
    let policies = [
        (Eviction::Predictive, WritePolicy::Through, Prefetch::Queue),
        (Eviction::Predictive, WritePolicy::Back, Prefetch::None),
        (Eviction::Lru, WritePolicy::Back, Prefetch::NextTurn),
        (Eviction::Lru, WritePolicy::Reuse, Prefetch::Queue),
    ];
    for_all_seeds(|case| {
        let bound = case.run(&case.rig, case.sizes, true).hits();
        let fault = |&(eviction, write, prefetch): &(_, _, _)| {
            let rig = case.rig.with(|options| {
                let strategy = &mut options.strategy;
                (strategy.cache.eviction, strategy.cache.write) = (eviction, write);
                strategy.prefetch = prefetch;
            });
            let hits = case.run(&rig, case.sizes, false).hits();
            let policy = format!("{:?}, {eviction:?} {write:?} {prefetch:?}", case.sizes);
            (hits > bound + 0.1).then(|| format!("{}, {policy}: {hits:.1} > {bound:.1}", case.name))
        };
        policies.iter().filter_map(fault).collect()
    });
}
