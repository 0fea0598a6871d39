//! Writes a simulation as Chrome trace events, which Perfetto opens.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use serde_json::{Value, json};
use terrace_kvcache::Tier;
use terrace_loadgen::report::Outcome;
use terrace_scheduler::Scheduler;
use terrace_timing::Deployment;
use terrace_timing::cluster::Cluster;

use crate::assess::Snapshot;
use crate::sim::{FinishedStep, Observer};

const VERSION: u32 = 1;
/// Counters are read no more often than this.
const INTERVAL: Duration = Duration::from_millis(250);
/// The processes that group the tracks; one for each pool follows.
const REQUESTS: usize = 1;
const COUNTERS: usize = 2;
const POOLS: usize = 3;

/// A track of steps for each worker, a span for each request, and counters for tiers and links.
pub struct Timeline<W> {
    out: W,
    /// The first error ends the writing.
    written: io::Result<()>,
    events: u64,
    last: Option<(Duration, Snapshot)>,
}

impl<W: Write> Timeline<W> {
    /// Starts the file.
    pub fn new(mut out: W, deployment: &Deployment) -> Self {
        let written = write!(out, r#"{{"otherData":{{"version":{VERSION}}},"traceEvents":["#);
        let mut timeline = Self { out, written, events: 0, last: None };
        timeline.name("process_name", (REQUESTS, 0), "Requests");
        timeline.name("process_name", (COUNTERS, 0), "Cache and links");
        let mut tid = 0;
        for (pid, pool) in (POOLS..).zip(&deployment.pools) {
            timeline.name("process_name", (pid, 0), &format!("{:?}: {}", pool.role, pool.layout));
            for _ in &pool.workers {
                timeline.name("thread_name", (pid, tid + 1), &format!("worker {tid}"));
                tid += 1;
            }
        }
        timeline
    }

    /// Ends the file.
    pub fn finish(mut self) -> io::Result<W> {
        self.written.and_then(|()| writeln!(self.out, "\n]}}")).map(|()| self.out)
    }

    fn name(&mut self, what: &str, (pid, tid): (usize, usize), name: &str) {
        self.event(
            &json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}),
        );
    }

    fn event(&mut self, event: &Value) {
        if self.written.is_ok() {
            self.written = write!(self.out, "{}\n{event}", if self.events > 0 { "," } else { "" });
            self.events += 1;
        }
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

impl<W: Write> Observer for Timeline<W> {
    fn ended(&mut self, outcome: &Outcome) {
        let first = outcome.first_token.unwrap_or(outcome.end);
        let answer = if outcome.failure.is_some() { "failed" } else { "answer" };
        let args = json!({
            "request": outcome.request, "prompt_tokens": outcome.trace_input_tokens,
            "cached_tokens": outcome.cached_tokens, "output_tokens": outcome.output_tokens,
        });
        for (name, from, to) in
            [("to first token", outcome.sent, first), (answer, first, outcome.end)]
        {
            for (phase, at, args) in [("b", from, &args), ("e", to, &json!({}))] {
                self.event(&json!({
                    "ph": phase, "name": name, "cat": "request", "id": outcome.request,
                    "pid": REQUESTS, "tid": 0, "ts": micros(at), "args": args,
                }));
            }
        }
    }

    fn step(&mut self, step: &FinishedStep) {
        let name = match (step.prefill_tokens, step.decoding) {
            (0, _) => "decode",
            (_, 0) => "prefill",
            _ => "prefill and decode",
        };
        let [start, end] = [step.start, step.start + step.duration].map(micros);
        self.event(&json!({
            "ph": "X", "name": name, "pid": POOLS + step.pool, "tid": step.worker + 1,
            "ts": start, "dur": end - start,
            "args": {"steps": step.repeats, "prompt_tokens": step.prefill_tokens, "decoding": step.decoding},
        }));
    }

    fn moment(&mut self, now: Duration, core: &Scheduler, cluster: &Cluster) -> ControlFlow<()> {
        if self.last.as_ref().is_none_or(|(at, _)| now >= *at + INTERVAL) {
            let (snapshot, earlier) = (Snapshot::take(now, core, cluster), self.last.take());
            let mut count = |name: String, at: Duration, args: Value| {
                self.event(&json!({"ph": "C", "name": name, "pid": COUNTERS, "ts": micros(at), "args": args}));
            };
            for tier in Tier::ALL.into_iter().filter(|&tier| snapshot.tiers[tier].total() > 0) {
                let (name, blocks) = (format!("{} blocks", tier.name()), snapshot.tiers[tier]);
                count(name, now, json!({"in use": blocks.held, "cached": blocks.cached}));
            }
            if let Some((at, earlier)) = earlier {
                for kind in snapshot.link_bytes.keys() {
                    count(kind.clone(), at, json!({"GB/s": snapshot.link_rate(&earlier, kind)}));
                }
            }
            self.last = Some((now, snapshot));
        }
        ControlFlow::Continue(())
    }
}
