//! What must hold of any run.

use std::time::Duration;

use terrace_kvcache::{Eviction, Size, WritePolicy};
use terrace_loadgen::load::Load;
use terrace_planner::sim::{FinishedStep, Observer};
use terrace_scheduler::{Handoff, Prefetch};
use terrace_timing::Pools;

use crate::{
    Rig, assert_near, closed, one, open, pool, returning, shared, split, tpot, trace_at, ttft,
};

/// The time that requests spent decoding, as the workers saw it.
#[derive(Default)]
struct Decoding(Duration);

impl Observer for Decoding {
    fn step(&mut self, step: &FinishedStep) {
        self.0 += step.duration * step.decoding as u32;
    }
}

#[test]
fn littles_law_holds_between_the_workers_and_the_clients() {
    let mut decoding = Decoding::default();
    let report = Rig::llama(one(2, 2)).watch(&open(20.0, 1, 300, 1000, 100), &mut decoding).report;
    let in_batches = decoding.0.as_secs_f64() / report.duration_s;
    let each_s = (report.e2e_ms.unwrap().mean - report.ttft_ms.unwrap().mean) / 1e3;
    assert!(in_batches > 10.0);
    assert_near(in_batches, report.requests_per_s * each_s, 1e-6);

    let report = Rig::llama(split(2)).run(&closed(16, 480, 500, 50)).report;
    assert_near(report.requests_per_s * report.e2e_ms.unwrap().mean / 1e3, 16.0, 0.03);
}

#[test]
fn the_wait_with_one_sequence_at_a_time_is_that_of_an_m_d_1_queue() {
    let mut rig = Rig::llama(Pools::One(terrace_timing::PoolOptions {
        max_num_seqs: Some(1),
        ..pool(1, 4, 1)
    }));
    rig.profile.software.clear();
    let service_ms = rig.run(&closed(1, 1, 2000, 1)).ttft_breakdown_ms.computing;
    let busy = rig.run(&open(0.5e3 / service_ms, 7, 8000, 2000, 1));
    assert_near(busy.ttft_breakdown_ms.queueing, service_ms / 2.0, 0.1);
    assert_near(busy.deployment.pools[0].busy_share, 0.5, 0.05);
}

#[test]
fn the_same_seed_gives_the_same_bytes() {
    let rig = Rig::llama(split(2)).with(|options| options.kv_host = Some(Size::Tokens(50_000)));
    let text = |seed| serde_json::to_string(&rig.run(&open(30.0, seed, 100, 900, 30))).unwrap();
    assert_eq!(text(1), text(1));
    assert_ne!(text(1), text(2));
}

#[test]
fn running_equal_steps_together_changes_nothing_that_matters() {
    let tight = |rig: Rig| rig.with(|options| options.kv_device = Some(Size::Tokens(9000)));
    let ranks = Rig::new("gb300", "DeepSeek-R1", Pools::One(pool(1, 1, 4)));
    for mut rig in
        [Rig::llama(one(2, 2)), Rig::llama(split(2)), tight(Rig::llama(one(1, 2))), ranks]
    {
        let workload = open(4.0, 3, 60, 1000, 300);
        let together = rig.run(&workload);
        rig.settings.shortcuts.coast = false;
        let singly = rig.run(&workload);
        assert_near(tpot(&together), tpot(&singly), 0.005);
        assert_near(ttft(&together), ttft(&singly), 0.03);
        assert_near(together.report.itl_ms.unwrap().mean, tpot(&together), 1e-4);
    }
}

#[test]
fn every_strategy_finishes_under_pressure_within_the_rate_of_its_links() {
    for (hardware, tp) in [("gb300", 1), ("tpuv7", 2)] {
        let base = Rig::new(hardware, "Llama-3.1-70B", split(tp));
        for handoff in [Handoff::Pull, Handoff::Push, Handoff::Layerwise] {
            for (write, prefetch) in
                [(WritePolicy::Through, Prefetch::None), (WritePolicy::Back, Prefetch::NextTurn)]
            {
                let rig = base.with(|options| {
                    [options.kv_device, options.kv_remote, options.kv_host, options.kv_disk] =
                        [30_000, 10_000, 20_000, 90_000].map(|tokens| Some(Size::Tokens(tokens)));
                    let strategy = &mut options.strategy;
                    (strategy.handoff, strategy.cache.write, strategy.prefetch) =
                        (handoff, write, prefetch);
                });
                let run = rig.run(&returning(100));
                assert!(run.handoff_tokens > 0 && run.links.len() >= 4, "{:?}", run.links);
                assert!(
                    run.links
                        .values()
                        .all(|link| link.peak_share.max(link.busiest_share) <= 1.000_001)
                );
                let parts = run.ttft_breakdown_ms;
                let sum = parts.front_end
                    + parts.queueing
                    + parts.loading
                    + parts.computing
                    + parts.handoff;
                assert_near(sum, ttft(&run), 1e-6);
            }
        }
    }
}

#[test]
fn one_worker_hits_as_an_lru_cache_does_on_the_mooncake_trace() {
    let Some(facts) = shared("traces/facts.json") else { return };
    let name = "mooncake/conversation_trace.jsonl";
    let trace = trace_at(&facts.with_file_name(name));
    let workload = Load { concurrency: Some(1), max_output: Some(1), ..Load::default() }
        .workload(trace)
        .unwrap();
    let facts: serde_json::Value = std::fs::read_to_string(facts).unwrap().parse().unwrap();
    for tokens in [1_000_000, 3_000_000, 10_000_000, 50_000_000] {
        let rig = Rig::llama(one(1, 4));
        let rig = rig.with(|options| {
            (options.kv_device, options.block_size) = (Some(Size::Tokens(tokens)), 512);
            options.strategy.cache.eviction = Eviction::Lru;
        });
        let report = rig.run(&workload).report;
        let ratio = report.cached_tokens.unwrap() as f64 / report.input_tokens as f64;
        let expected =
            facts["files"][name]["lru"][tokens.to_string()]["token_ratio"].as_f64().unwrap();
        assert!((ratio - expected).abs() <= 0.015, "{tokens}: {ratio} against {expected}");
    }
}
