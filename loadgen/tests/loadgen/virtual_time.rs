//! The schedule, the report and the sweep, driven as a simulation drives them.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use serde_json::json;
use terrace_loadgen::driver::Driver;
use terrace_loadgen::expected::Frame;
use terrace_loadgen::load::Load;
use terrace_loadgen::replay::Observer;
use terrace_loadgen::report::{
    Failure, FailureKind, Outcome, Report, RowFormat, Rows, Tally, Targets,
};
use terrace_loadgen::sweep::Sweep;
use terrace_loadgen::workload::Workload;
use terrace_traces::Trace;

use crate::{Run, trace, users};

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// For a server with blocks of 16 tokens.
pub(crate) fn driver(workload: &Workload, targets: Targets) -> Driver<'_> {
    Driver::new(workload, targets, NonZeroU32::new(16).unwrap(), Frame::default())
}

/// Runs `trace` against a server that fills in each outcome, and at least its end, as it is sent.
pub(crate) fn drive(
    trace: Trace,
    load: &Load,
    targets: Targets,
    mut serve: impl FnMut(&mut Outcome),
) -> Run {
    let workload = load.workload(trace).unwrap();
    let mut driver = driver(&workload, targets);
    let (mut now, mut ends, mut run) = (Duration::ZERO, BTreeMap::new(), Run::default());
    while !driver.is_done() {
        let next_end = ends.keys().next().map(|&(end, _)| end);
        now = now.max(driver.next_due().into_iter().chain(next_end).min().unwrap());
        if next_end == Some(now) {
            let (_, outcome) = ends.pop_first().unwrap();
            driver.end(&outcome);
            run.ended(&outcome);
        } else if let Some(mut outcome) = driver.next_request(now) {
            outcome.input_tokens = Some(outcome.trace_input_tokens);
            outcome.output_tokens = outcome.trace_output_tokens;
            serve(&mut outcome);
            ends.insert((outcome.end, outcome.request), outcome);
        }
    }
    Run { report: driver.finish(), ..run }
}

/// Runs `trace` against a server that takes `service` for each request, however many it has.
fn simulate(trace: Trace, load: &Load, service: Duration) -> Vec<Outcome> {
    drive(trace, load, Targets::default(), |outcome| outcome.end = outcome.sent + service).outcomes
}

/// When each request of two conversations is sent, if an answer takes a second.
fn sent_ms(load: Load) -> Vec<u128> {
    let file = r#"{"terrace_trace":1}
        {"arrival_s":0,"input_tokens":8,"output_tokens":1,"id":0}
        {"arrival_s":0.2,"input_tokens":8,"output_tokens":1,"id":1}
        {"arrival_s":0.4,"input_tokens":8,"output_tokens":1,"after":0,"think_s":2}
        {"arrival_s":0.6,"input_tokens":8,"output_tokens":1,"after":1,"id":3}
        {"arrival_s":8,"input_tokens":8,"output_tokens":1,"after":3}"#;
    simulate(trace(file), &load, ms(1000)).iter().map(|outcome| outcome.sent.as_millis()).collect()
}

#[test]
fn each_kind_of_load_sends_at_its_own_times() {
    let usual = Load::default;
    assert_eq!(sent_ms(usual()), [0, 200, 3000, 1200, 8000]);
    assert_eq!(sent_ms(Load { speed: Some(2.0), ..usual() }), [0, 100, 2000, 1100, 4000]);
    assert_eq!(sent_ms(Load { ignore_turns: true, ..usual() }), [0, 200, 400, 600, 8000]);
    assert_eq!(sent_ms(Load { max_think_s: Some(0.5), ..usual() }), [0, 200, 1500, 1200, 2700]);
    assert_eq!(sent_ms(users(1)), [0, 4000, 3000, 5000, 6000]);
    assert_eq!(sent_ms(users(usize::MAX)), [0, 0, 3000, 1000, 2000]);
    assert_eq!(sent_ms(Load { speed: Some(1.0), ..users(1) }), [0, 1000, 3000, 2000, 8000]);
    // Five requests in two conversations at half a request a second: one starts every 5 s, so
    // the first one's second turn is now second in the trace.
    let even = Load { rate: Some(0.5), burstiness: Some(f64::INFINITY), ..usual() };
    assert_eq!(sent_ms(even), [0, 3000, 5000, 6000, 12_800]);
}

#[test]
fn a_load_that_cannot_be_offered_names_the_flag() {
    let refusal = |load: Load| load.workload(Trace::uniform(1, 1, 1).unwrap()).unwrap_err().0;
    assert!(refusal(Load::default()).contains("--rate R or --concurrency N"));
    assert!(refusal(users(0)).contains("--concurrency"));
    assert!(refusal(Load { speed: Some(2.0), ..users(1) }).contains("no arrival times"));
    assert!(refusal(Load { rate: Some(f64::NAN), ..users(1) }).contains("--rate"));
    assert!(refusal(Load { max_think_s: Some(-1.0), ..users(1) }).contains("--max-think"));
}

/// A request for 11 tokens that was sent `lag` late, and whose tokens came `tpot` apart.
fn outcome(lag: u64, ttft: u64, tpot: u64) -> Outcome {
    Outcome {
        sent: ms(lag),
        first_token: Some(ms(lag + ttft)),
        end: ms(lag + ttft + 10 * tpot),
        trace_input_tokens: 100,
        trace_output_tokens: 11,
        input_tokens: Some(100),
        output_tokens: 11,
        cached_tokens: Some(32),
        expected_cached_tokens: 48,
        ..Outcome::default()
    }
}

fn report(outcomes: &[Outcome], targets: Targets) -> Report {
    let mut tally = Tally::new(targets);
    outcomes.iter().for_each(|outcome| tally.record(outcome));
    tally.record_gaps(ms(10), 99);
    tally.record_gaps(ms(110), 1);
    tally.finish()
}

#[test]
fn a_report_has_the_figures_worked_out_by_hand() {
    let failure = Some(Failure::new(FailureKind::Timeout, "too slow"));
    let outcomes = [
        outcome(0, 100, 10),
        outcome(150, 100, 10),
        outcome(0, 400, 10),
        outcome(0, 200, 30),
        Outcome { failure, ..outcome(0, 1000, 100) },
    ];
    let report =
        report(&outcomes, Targets { ttft_ms: Some(200.0), tpot_ms: Some(20.0), e2e_ms: None });
    assert_eq!(
        (report.requests, report.completed, report.failed, report.duration_s),
        (5, 4, 1, 2.0)
    );
    assert_eq!(
        (report.input_tokens, report.output_tokens, report.output_tokens_per_s),
        (400, 44, 22.0)
    );
    assert_eq!((report.cached_tokens, report.expected_cached_tokens), (Some(128), 192));
    // The second request is good for the server, and too late for whoever was waiting.
    assert_eq!((report.goodput_rps, report.on_target_share), (1.0, 0.2));
    for (latency, mean, p50, p99) in [
        (report.ttft_ms, 200.0, 100.0, 400.0),
        (report.tpot_ms, 15.0, 10.0, 30.0),
        (report.itl_ms, 11.0, 10.0, 10.0),
        (report.e2e_ms, 350.0, 200.0, 500.0),
        (report.send_lag_ms, 30.0, 0.0, 150.0),
    ] {
        let latency = latency.unwrap();
        assert_eq!(latency.mean, mean);
        assert!((latency.p50 - p50).abs() <= p50 / 1e3 && (latency.p99 - p99).abs() <= p99 / 1e3);
    }
    assert_eq!(report.warnings.len(), 1);
    assert!(report.to_string().contains("timeout            1  too slow"), "{report}");
    assert_eq!(serde_json::from_value::<Report>(json!(report)).unwrap(), report);
}

#[test]
fn a_report_with_fewer_or_more_keys_opens() {
    let json = json!({"version": 1, "completed": 3, "ttft_ms": {"p50": 2.5}, "added_later": true});
    let report: Report = serde_json::from_value(json).unwrap();
    assert_eq!((report.completed, report.ttft_ms.unwrap().p50), (3, 2.5));
}

#[test]
fn rows_carry_their_version_and_keep_a_servers_words_as_text() {
    let failure = Some(Failure::new(FailureKind::Http(400), "=1+1, \"twice\"\nover"));
    let rows = |format| {
        let mut rows = Rows::new(format, Vec::new());
        rows.write(2, &Outcome { failure: failure.clone(), ..outcome(5, 100, 10) }).unwrap();
        String::from_utf8(rows.finish().unwrap()).unwrap()
    };
    assert_eq!(
        rows(RowFormat::Csv),
        "version,request,due_s,sent_s,send_lag_ms,ttft_ms,tpot_ms,e2e_ms,trace_input_tokens,\
         trace_output_tokens,input_tokens,output_tokens,cached_tokens,expected_cached_tokens,error,message,stage,server\n\
         1,0,0.0,0.005,5.0,100.0,10.0,200.0,100,11,100,11,32,48,http_400,\"'=1+1, \"\"twice\"\" over\",2,0\n"
    );
    let row: serde_json::Value = rows(RowFormat::Jsonl).parse().unwrap();
    assert_eq!((&row["version"], &row["message"]), (&json!(1), &json!("=1+1, \"twice\" over")));
}

#[test]
fn a_sweep_finds_the_capacity_of_a_queue_from_below_and_from_above() {
    // One request at a time and 20 ms for each: 50 a second.
    let targets = Targets { e2e_ms: Some(40.0), ..Targets::default() };
    let search = |start, requests| {
        let mut sweep = Sweep::new(start, 90.0, &targets).unwrap();
        while let Some(rate) = sweep.next_rate() {
            let load = Load { rate: Some(rate), burstiness: Some(f64::INFINITY), ..users(1) };
            sweep.record(
                rate,
                report(&simulate(Trace::uniform(requests, 1, 1).unwrap(), &load, ms(20)), targets),
            );
        }
        sweep
    };
    for start in [1.0, 300.0] {
        let sweep = search(start, 500);
        let found = sweep.max_rate_rps.unwrap();
        assert_eq!(sweep.warnings, [""; 0]);
        assert!((50.0 / 1.05..50.2).contains(&found), "{found}");
    }
    // Two requests meet the target at any rate, which says nothing of the server.
    let burst = search(1.0, 2);
    assert!(burst.max_rate_rps.unwrap() > 1000.0);
    assert!(burst.warnings[0].contains("2 requests are too few"), "{:?}", burst.warnings);
    let hopeless = search(10_000.0, 500);
    assert_eq!((hopeless.max_rate_rps, hopeless.failed_rate_rps), (None, Some(1250.0)));
    assert!(Sweep::new(1.0, 90.0, &Targets::default()).is_err());
}
