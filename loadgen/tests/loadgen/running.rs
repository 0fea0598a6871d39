//! Whole runs on the wall clock: turns, failures, interruption and sweeps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use terrace_loadgen::load::Load;
use terrace_loadgen::replay::{Observer, Progress, Replay};
use terrace_loadgen::report::{Failure, FailureKind, Targets};
use terrace_loadgen::sweep::Sweep;
use terrace_traces::Trace;
use tokio::sync::oneshot;

use crate::wire::Reply;
use crate::{Server, trace, users};

#[tokio::test]
async fn a_turn_reaches_the_server_after_the_answer_before_it_and_its_think_time() {
    let server = Server::new(|request| Reply::answer(request, 150, 0));
    let file = r#"{"terrace_trace":1}
        {"arrival_s":0,"input_tokens":8,"output_tokens":1,"id":0}
        {"arrival_s":0.001,"input_tokens":9,"output_tokens":1,"after":0,"think_s":0.1}"#;
    server.run_with(trace(file), &Load::default(), None).await;
    let seen = server.take_seen();
    assert!(seen[1].at - seen[0].at >= Duration::from_millis(250));
}

#[tokio::test]
async fn failures_are_counted_by_kind_and_do_not_stop_the_run() {
    let count = AtomicUsize::new(0);
    let mut server = Server::new(move |request| match count.fetch_add(1, Ordering::Relaxed) {
        0 | 1 => Reply::plain(429, json!({"error": {"message": "slow\u{1b}[2Jdown"}})),
        2 => Reply::plain(502, "Bad gateway"),
        3 => Reply::plain(200, json!({"choices": [{"text": "not streamed"}]})),
        4 => Reply::stream().event(0, "[DONE]"),
        5 => Reply::answer(request, 60_000, 0),
        _ => Reply::answer(request, 0, 0),
    });
    server.settings.timeout_s = Some(2.0);
    let report = server.run(Trace::uniform(8, 8, 2).unwrap()).await;
    assert_eq!((report.requests, report.completed, report.failed), (8, 2, 6));
    assert_eq!(
        json!(report.errors),
        json!({"http_429": 2, "http_502": 1, "protocol": 2, "timeout": 1})
    );
    assert_eq!(report.error_examples["http_429"], "slow [2Jdown");
}

/// Fires when two requests have ended and a third is in flight.
struct StopsAtThird(Option<oneshot::Sender<()>>);

impl Observer for StopsAtThird {
    fn progress(&mut self, progress: Progress) {
        self.0.take_if(|_| {
            matches!(progress, Progress { total: Some(10), ended: 2, failed: 0, in_flight: 1, .. })
        });
    }
}

#[tokio::test]
async fn an_interrupted_run_reports_what_was_sent() {
    let count = AtomicUsize::new(0);
    let server = Server::new(move |request| {
        Reply::answer(
            request,
            if count.fetch_add(1, Ordering::Relaxed) < 2 { 0 } else { 600_000 },
            0,
        )
    });
    let replay = Replay::connect(&server.settings, None).await.unwrap();
    let workload = users(1).workload(Trace::uniform(10, 8, 2).unwrap()).unwrap();
    let (trigger, stop) = oneshot::channel();
    let stop = async { stop.await.unwrap_or(()) };
    let report = replay.run(workload, stop, &mut StopsAtThird(Some(trigger))).await;
    assert_eq!((report.interrupted, report.completed, report.unsent), (true, 2, 7));
    assert_eq!(json!(report.errors), json!({"interrupted": 1}));
}

/// Keeps the failures that it is told of, and fires at the second.
struct StopsAtSecondKind(Vec<FailureKind>, Option<oneshot::Sender<()>>);

impl Observer for StopsAtSecondKind {
    fn failure(&mut self, failure: &Failure) {
        self.0.push(failure.kind);
        self.1.take_if(|_| self.0.len() == 2);
    }
}

#[tokio::test]
async fn each_kind_of_failure_is_told_once_and_while_the_run_goes_on() {
    let server = Server::new(|request| match request.max_tokens() {
        1 => Reply::plain(404, "no such model"),
        2 => Reply::plain(503, "busy"),
        _ => Reply::answer(request, 600_000, 0),
    });
    let replay = Replay::connect(&server.settings, None).await.unwrap();
    let requests = trace("num_prefill_tokens,num_decode_tokens\n8,1\n8,1\n8,2\n8,3\n");
    let (trigger, stop) = oneshot::channel();
    let mut observer = StopsAtSecondKind(Vec::new(), Some(trigger));
    let stop = async { stop.await.unwrap_or(()) };
    replay.run(users(1).workload(requests).unwrap(), stop, &mut observer).await;
    assert_eq!(observer.0, [FailureKind::Http(404), FailureKind::Http(503)]);
}

#[tokio::test]
async fn a_sweep_stops_where_the_server_does_and_never_repeats_a_prompt() {
    // Two runs of four requests are served, and nothing after them.
    let count = AtomicUsize::new(0);
    let mut server = Server::new(move |request| match count.fetch_add(1, Ordering::Relaxed) {
        0..8 => Reply::answer(request, 0, 0),
        _ => Reply::plain(503, "{}"),
    });
    server.settings.targets = Targets { ttft_ms: Some(60_000.0), ..Targets::default() };
    let replay = Replay::connect(&server.settings, None).await.unwrap();
    let mut sweep = Sweep::new(100.0, 90.0, &server.settings.targets).unwrap();
    let requests = (&Trace::uniform(4, 32, 1).unwrap(), &Load::default());
    replay.sweep(&mut sweep, requests, std::future::pending(), &mut ()).await.unwrap();
    assert_eq!((sweep.max_rate_rps, sweep.failed_rate_rps), (Some(200.0), Some(206.25)));
    let prompts: std::collections::HashSet<_> = server.take_prompts().into_iter().collect();
    assert_eq!(prompts.len(), 4 * sweep.steps.len());
}
