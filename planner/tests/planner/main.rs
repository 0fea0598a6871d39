//! The simulator against the laws of queues, and the fit against machines whose truth is known.

mod features;
mod fitting;
mod laws;
mod memory;
mod studies;
mod tight_pools;

use std::path::{Path, PathBuf};

use terrace_loadgen::load::Load;
use terrace_loadgen::workload::Workload;
use terrace_planner::sim::{Observer, Settings, Simulation, simulate};
use terrace_spec::{ModelSpec, WeightFormat};
use terrace_timing::{Deployment, Options, PoolOptions, Pools, Profile};
use terrace_traces::Trace;
use terrace_traces::read::{ReadOptions, Source, read};

/// A deployment to vary.
#[derive(Clone)]
struct Rig {
    profile: Profile,
    model: ModelSpec,
    options: Options,
    settings: Settings,
}

impl Rig {
    fn new(hardware: &str, model: &str, pools: Pools) -> Self {
        Self {
            profile: Profile::built_in(hardware).unwrap(),
            model: ModelSpec::built_in(model).unwrap(),
            options: Options {
                pools,
                quant: Some(WeightFormat::Fp8),
                block_size: 64,
                ..Options::default()
            },
            settings: Settings::default(),
        }
    }

    fn llama(pools: Pools) -> Self {
        Self::new("gb300", "Llama-3.1-70B", pools)
    }

    fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut rig = self.clone();
        change(&mut rig.options);
        rig
    }

    fn watch(&self, workload: &Workload, observer: &mut dyn Observer) -> Simulation {
        let deployment = Deployment::new(&self.profile, &self.model, self.options.clone()).unwrap();
        simulate(&deployment, workload, &self.settings, observer).unwrap()
    }

    /// A run in which every request must complete.
    fn run(&self, workload: &Workload) -> Simulation {
        let simulation = self.watch(workload, &mut ());
        assert_eq!(simulation.report.completed as usize, workload.trace().requests().len());
        simulation
    }
}

fn pool(workers: usize, tp: usize, dp: usize) -> PoolOptions {
    PoolOptions { workers: Some(workers), tp: Some(tp), dp: Some(dp), ..PoolOptions::default() }
}

fn one(workers: usize, tp: usize) -> Pools {
    Pools::One(pool(workers, tp, 1))
}

fn split(tp: usize) -> Pools {
    Pools::Split { prefill: pool(1, tp, 1), decode: pool(1, tp, 1) }
}

fn closed(users: usize, requests: usize, isl: u32, osl: u32) -> Workload {
    let load = Load { concurrency: Some(users), ..Load::default() };
    load.workload(Trace::uniform(requests, isl, osl).unwrap()).unwrap()
}

fn open(rate: f64, seed: u64, requests: usize, isl: u32, osl: u32) -> Workload {
    let load = Load { rate: Some(rate), seed, ..Load::default() };
    load.workload(Trace::uniform(requests, isl, osl).unwrap()).unwrap()
}

fn trace_at(path: &Path) -> Trace {
    read(Source::Path(path), &ReadOptions::default(), None).unwrap().0
}

/// Eight prompts of 8,192 tokens in turn, three times over, `gap_ms` apart.
fn returning(gap_ms: usize) -> Workload {
    let line = |at: usize| {
        let ids: Vec<_> = (0..16).map(|block| at % 8 * 16 + block).collect();
        let time = at * gap_ms;
        format!(
            "{{\"timestamp\":{time},\"input_length\":8192,\"output_length\":8,\"hash_ids\":{ids:?}}}\n"
        )
    };
    workload_of(&(0..24).map(line).collect::<String>())
}

/// A trace file with this text, at its own times.
fn workload_of(text: &str) -> Workload {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Load::default().workload(trace_at(file.path())).unwrap()
}

/// A file of the folder beside the repository, or `None` if the test is to be skipped.
fn shared(path: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(path);
    if !path.exists() {
        assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "{} is missing", path.display());
        eprintln!("skipped: ../shared is absent");
    }
    path.exists().then_some(path)
}

fn ttft(simulation: &Simulation) -> f64 {
    simulation.report.ttft_ms.unwrap().mean
}

fn tpot(simulation: &Simulation) -> f64 {
    simulation.report.tpot_ms.unwrap().mean
}

#[track_caller]
fn assert_near(value: f64, expected: f64, share: f64) {
    assert!((value / expected - 1.0).abs() <= share, "{value} is not within {share} of {expected}");
}
