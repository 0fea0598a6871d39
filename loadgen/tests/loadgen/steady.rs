//! Warm-ups, looping traces, users who start partway in, and stages, in virtual time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;
use terrace_loadgen::load::Load;
use terrace_loadgen::report::{Failure, FailureKind, Outcome, Report, Targets};
use terrace_loadgen::stages::{Level, Stages};
use terrace_traces::Trace;

use crate::virtual_time::{drive, driver, ms};
use crate::{Run, assert_warns, trace, users};

fn window(warmup_s: f64, duration_s: f64, load: Load) -> Load {
    Load { warmup_s: Some(warmup_s), duration_s: Some(duration_s), ..load }
}

fn rate(per_s: f64) -> Load {
    Load { rate: Some(per_s), ..Load::default() }
}

fn even(per_s: f64) -> Load {
    Load { burstiness: Some(f64::INFINITY), ..rate(per_s) }
}

fn uniform() -> Trace {
    Trace::uniform(7, 100, 11).unwrap()
}

/// A server that takes `service` for each request, however many it has.
fn run(trace: Trace, load: &Load, service: Duration) -> Run {
    drive(trace, load, Targets::default(), |outcome| outcome.end = outcome.sent + service)
}

/// A server that takes one request at a time, for 100 ms each.
fn queue(load: &Load, targets: Targets) -> Report {
    let mut free = Duration::ZERO;
    let serve = |outcome: &mut Outcome| {
        free = free.max(outcome.sent) + ms(100);
        (outcome.first_token, outcome.end) = (Some(free - ms(90)), free);
    };
    drive(uniform(), load, targets, serve).report
}

/// `count` conversations of `turns` turns, each of which adds a block and follows a pause.
fn conversations(count: usize, turns: usize, think_s: f64) -> Trace {
    let mut file = json!({"terrace_trace": 1, "block_size": 16}).to_string();
    for (conversation, turn) in (0..count).flat_map(|c| (0..turns).map(move |turn| (c, turn))) {
        let id = conversation * turns + turn;
        let line = json!({
            "arrival_s": (1000 * conversation + turn) as f64, "id": id,
            "input_tokens": 16 * (turn + 1) + 1, "output_tokens": 1,
            "blocks": (id - turn..=id).collect::<Vec<_>>(),
            "after": (turn > 0).then(|| id - 1), "think_s": (turn > 0).then_some(think_s),
        });
        file += &format!("\n{line}");
    }
    trace(&file)
}

#[test]
fn only_what_is_sent_in_the_window_is_measured_and_nothing_is_sent_after_it() {
    // The server is slow until the warm-up is over.
    let serve = |outcome: &mut Outcome| {
        outcome.end = outcome.sent + if outcome.sent < ms(1900) { ms(900) } else { ms(100) };
    };
    let Run { report, outcomes } =
        drive(uniform(), &window(1.9, 10.0, even(4.0)), Targets::default(), serve);
    assert_eq!((report.requests, report.completed, report.duration_s), (40, 40, 10.0));
    assert_eq!((report.input_tokens, report.e2e_ms.unwrap().max), (4000, 100.0));
    let measured = report.window.unwrap();
    assert_eq!((measured.from_s, measured.warmup_requests, measured.steady), (1.9, 8, true));
    assert_eq!(outcomes.last().unwrap().sent, ms(11_750));
}

#[test]
fn rates_count_the_part_of_an_answer_that_lies_in_the_window() {
    // Two users whose answers take 4 s, in a window of 5 s that no answer starts or ends with.
    let serve = |outcome: &mut Outcome| {
        (outcome.first_token, outcome.end) = (Some(outcome.sent), outcome.sent + ms(4000));
    };
    let report = drive(uniform(), &window(1.0, 5.0, users(2)), Targets::default(), serve).report;
    assert_eq!((report.requests, report.requests_per_s, report.output_tokens_per_s), (2, 0.5, 5.5));
    assert_warns(&report, "it lasted 5.0 s, and a request takes 4.0 s");
}

#[test]
fn a_warmup_alone_measures_the_rest_of_the_trace() {
    let load = |warmup_s| Load { warmup_s: Some(warmup_s), ..even(1.0) };
    let report = run(uniform(), &load(2.2), ms(100)).report;
    assert_eq!((report.requests, report.duration_s, report.requests_per_s), (4, 3.9, 4.0 / 3.9));
    let late = run(uniform(), &load(60.0), ms(500)).report;
    assert_eq!((late.requests, late.duration_s, late.window.unwrap().steady), (0, 0.0, false));
    assert_warns(&late, "none was measured");
}

#[test]
fn a_trace_loops_on_its_clock_and_no_pass_hits_another() {
    let file = r#"{"terrace_trace":1,"block_size":16}
        {"arrival_s":0,"input_tokens":33,"output_tokens":1,"blocks":[0,1],"id":0}
        {"arrival_s":1,"input_tokens":33,"output_tokens":1,"blocks":[0,2]}
        {"arrival_s":4,"input_tokens":49,"output_tokens":1,"blocks":[0,1,3],"after":0}"#;
    let Run { outcomes, .. } = run(trace(file), &window(0.0, 14.0, Load::default()), ms(100));
    let sent: Vec<_> =
        outcomes.iter().map(|o| (o.sent.as_secs(), o.expected_cached_tokens)).collect();
    assert_eq!(sent, [(0, 0), (1, 16), (4, 32), (6, 0), (7, 16), (10, 32), (12, 0), (13, 16)]);
}

#[test]
fn passes_at_a_rate_have_gaps_of_their_own_and_keep_the_rate() {
    let Run { report, outcomes } = run(uniform(), &window(0.0, 1000.0, rate(10.0)), ms(1));
    let gap = |at: usize| outcomes[at + 1].sent - outcomes[at].sent;
    assert_ne!([gap(0), gap(1)], [gap(7), gap(8)]);
    assert!((9700..10_300).contains(&report.requests), "{}", report.requests);
}

#[test]
fn users_hold_more_conversations_than_the_trace_has_and_start_partway_in() {
    let load = window(0.0, 600.0, users(50));
    let Run { report, outcomes } = run(conversations(3, 20, 4.0), &load, ms(1000));
    let first: Vec<_> = outcomes.iter().filter(|outcome| outcome.sent.is_zero()).collect();
    let turns: BTreeSet<_> = first.iter().map(|outcome| outcome.request % 20).collect();
    assert_eq!((first.len(), turns), (50, (5..15).collect()));
    assert!(first.iter().all(|outcome| outcome.expected_cached_tokens == 0));

    let mut spans: BTreeMap<usize, Vec<&Outcome>> = BTreeMap::new();
    outcomes
        .iter()
        .for_each(|outcome| spans.entry(outcome.request / 20).or_default().push(outcome));
    for turns in spans.values().flat_map(|turns| turns.windows(2)) {
        assert_eq!(turns[1].sent, turns[0].end + ms(4000));
        assert_eq!(turns[1].expected_cached_tokens as usize, 16 * (turns[1].request % 20));
    }
    for at in (0..590).map(|second| ms(1000 * second + 500)) {
        let is_alive =
            |turns: &&Vec<&Outcome>| turns[0].sent <= at && at < turns[turns.len() - 1].end;
        assert_eq!(spans.values().filter(is_alive).count(), 50, "at {at:?}");
    }
    // 20 answers and 19 pauses take 96 s.
    assert!((report.requests_per_s / (50.0 * 20.0 / 96.0) - 1.0).abs() < 0.01, "{report}");
}

#[test]
fn a_conversation_that_starts_partway_resumes_each_of_its_agents() {
    // A main agent, and a sub-agent that runs beside it from the start.
    let mut file = json!({"terrace_trace": 1}).to_string();
    for id in 0..12_usize {
        let after = (id > 0).then(|| id.saturating_sub(2));
        let line = json!({
            "arrival_s": id, "input_tokens": 8, "output_tokens": 1, "id": id, "after": after,
            "think_s": after.map(|_| 100),
        });
        file += &format!("\n{line}");
    }
    let Run { outcomes, .. } = run(trace(&file), &window(0.0, 50.0, users(1)), ms(5000));
    let [one, other] = &outcomes[..] else { panic!("{outcomes:?}") };
    assert!((3..9).contains(&one.request) && other.request == one.request + 1);
    assert_eq!((one.sent, other.sent), (ms(0), ms(1000)));
}

#[test]
fn the_window_opens_when_every_user_has_sent_its_warmup_requests() {
    let load = Load { warmup_requests: Some(10), ..window(2.0, 1000.0, users(4)) };
    let Run { report, outcomes } = run(conversations(2, 8, 60.0), &load, ms(1000));
    assert_eq!(outcomes.iter().filter(|outcome| outcome.end <= ms(10_000)).count(), 40);
    assert_eq!((report.window.unwrap().from_s, report.duration_s), (12.0, 1000.0));
    assert!(report.requests < 100, "pauses are kept after the warm-up: {report}");
}

#[test]
fn without_a_duration_a_short_trace_is_played_once_and_says_so() {
    let workload = users(8).workload(conversations(3, 2, 0.0)).unwrap();
    assert!(workload.warnings()[0].contains("pass --duration to keep 8 going"));
    assert_eq!(run(conversations(3, 2, 0.0), &users(8), ms(1)).report.requests, 6);
}

#[test]
fn a_rate_that_long_conversations_reach_late_names_the_warmup_that_it_needs() {
    let load = |warmup_s| window(warmup_s, 100.0, even(20.0));
    let warnings =
        |warmup_s| load(warmup_s).workload(conversations(1, 20, 10.0)).unwrap().warnings().join("");
    assert!(warnings(0.0).contains("pass --warmup 180,"), "{}", warnings(0.0));
    assert_eq!(warnings(180.0), "");
    let sent = |warmup_s| run(conversations(1, 20, 10.0), &load(warmup_s), ms(1)).report.requests;
    assert!(sent(0.0) < 1000 && sent(180.0) > 1950, "{} and {}", sent(0.0), sent(180.0));
}

#[test]
fn users_do_not_spin_on_a_server_that_is_gone() {
    let refuse = |outcome: &mut Outcome| {
        outcome.end = outcome.sent;
        outcome.failure = Some(Failure::new(FailureKind::Connect, "refused"));
    };
    let report = drive(uniform(), &window(0.0, 60.0, users(2)), Targets::default(), refuse).report;
    assert!((100..150).contains(&report.failed), "{}", report.failed);
}

#[test]
fn a_queue_that_grows_is_told_from_one_that_only_wavers() {
    for seed in 0..20 {
        let report = |load| queue(&window(20.0, 200.0, Load { seed, ..load }), Targets::default());
        let calm = report(rate(7.0));
        assert!(calm.window.unwrap().steady, "{seed}: {:?}", calm.warnings);
        assert!(report(users(30)).window.unwrap().steady);
        // The wait is in the server, or with a cap in the client.
        for concurrency in [None, Some(4)] {
            let over = report(Load { concurrency, ..rate(12.0) });
            assert!(over.window.unwrap().queue_grows && !over.meets(1.0), "{seed}: {over}");
            assert_warns(&over, "the window was not steady: the queue still grows");
            assert!((over.requests_per_s - 10.0).abs() < 0.05, "{over}");
        }
    }
}

#[test]
fn a_cache_that_still_fills_and_a_load_that_still_builds_are_not_steady() {
    let warming = |outcome: &mut Outcome| {
        outcome.end = outcome.sent + ms(10);
        outcome.cached_tokens = Some(outcome.sent.as_secs().min(80) as u32);
    };
    let report = |warmup_s| {
        drive(uniform(), &window(warmup_s, 100.0, rate(5.0)), Targets::default(), warming).report
    };
    assert_warns(&report(0.0), "cache hits went from 1");
    assert!(report(80.0).window.unwrap().steady);

    // A conversation lasts 400 s, and the server keeps up with any number of them.
    let report = |warmup_s| {
        run(conversations(1, 40, 0.0), &window(warmup_s, 400.0, even(40.0)), ms(10_000)).report
    };
    let early = report(0.0);
    assert_warns(&early, "the load still builds up");
    assert!(!early.window.unwrap().queue_grows && report(400.0).window.unwrap().steady);
}

#[test]
fn stages_name_the_highest_load_that_met_the_targets() {
    let targets = Targets { ttft_ms: Some(500.0), ..Targets::default() };
    let mut stages = Stages::new(90.0);
    for level in Level::list(&[6.0, 2.0, 15.0], &[]).unwrap() {
        stages.record(level, queue(&level.of(&window(10.0, 100.0, Load::default())), targets));
    }
    let json = json!(stages);
    let column = |key| json["stages"].as_array().unwrap().iter().map(|s| s[key].clone()).collect();
    let (rates, met): (Vec<_>, Vec<_>) = (column("rate"), column("met"));
    assert_eq!(json!([rates, met]), json!([[6.0, 2.0, 15.0], [true, true, false]]));
    assert_eq!(json["highest_met"], json!({"rate": 6.0}));
    let table = stages.to_string();
    assert!(table.contains("missed, queue grows") && table.contains("is --rate 6:"), "{table}");
    assert!(stages.warnings()[0].starts_with("at --rate 15: the window was not steady"));
    assert!(Level::list(&[1.0, 2.0], &[1, 2]).is_err());
}

#[test]
fn a_window_that_cannot_be_filled_names_the_flag() {
    let refusal = |load: Load, trace| load.workload(trace).unwrap_err().0;
    for bad in [-1.0, f64::NAN, 1e300] {
        assert!(refusal(window(bad, 1.0, users(1)), uniform()).contains("--warmup"));
        assert!(refusal(window(1.0, bad, users(1)), uniform()).contains("--duration"));
    }
    assert!(refusal(window(0.0, 1.0, users(usize::MAX)), uniform()).contains("--concurrency"));
    let on_clock = Load { warmup_requests: Some(1), ..window(0.0, 1.0, rate(1.0)) };
    assert!(refusal(on_clock, uniform()).contains("--warmup-requests needs"));
    let at_once = conversations(1, 1, 0.0);
    assert!(refusal(window(0.0, 1.0, Load::default()), at_once).contains("arrive at once"));
}

#[test]
fn requests_that_were_due_and_never_sent_are_counted_and_miss_the_targets() {
    let capped = |per_s| window(0.0, 10.0, Load { concurrency: Some(1), ..even(per_s) });
    let report = run(uniform(), &capped(10.0), ms(500)).report;
    assert_eq!((report.requests, report.unsent, report.on_target_share), (20, 80, 0.2));
    assert_warns(&report, "80 requests were due and still unsent");
    assert_eq!(run(uniform(), &capped(10.0), ms(50)).report.unsent, 0);
    assert_eq!(run(uniform(), &window(0.0, 10.0, users(3)), ms(300)).report.unsent, 0);
    let flood = run(uniform(), &capped(1e6), ms(500)).report.unsent;
    assert!((9_900_000..10_000_000).contains(&flood), "{flood}");
}

#[test]
fn a_stage_that_is_too_short_to_tell_is_not_the_capacity() {
    let stages = |levels: Result<Vec<Level>, _>, load: Load, service| {
        let mut stages = Stages::new(90.0);
        for level in levels.unwrap() {
            let requests = Trace::uniform(100, 8, 2).unwrap();
            stages.record(level, run(requests, &level.of(&load), service).report);
        }
        stages
    };
    let once = stages(Level::list(&[10.0, 400.0, 8000.0], &[]), even(1.0), ms(100));
    assert_eq!(once.highest_met, Some(Level::Rate(10.0)));
    assert!(once.answer().ends_with("Too short to tell: --rate 400, --rate 8000."), "{once}");
    let warnings = once.warnings().join("\n");
    assert!(warnings.contains("are one burst") && warnings.contains("of 8000.00"), "{warnings}");

    let crowd = stages(Level::list(&[], &[4, 500]), Load::default(), ms(100));
    assert_eq!(crowd.highest_met, Some(Level::Concurrency(4)));
    let scaled = Load { scale: Some(0.5), ..even(1.0) };
    let halved = stages(Level::list(&[1.0, 2.0], &[]), scaled, ms(100));
    assert_eq!(halved.highest_met, Some(Level::Rate(2.0)));

    let brief = stages(Level::list(&[20.0, 200.0], &[]), window(0.0, 0.5, even(1.0)), ms(1000));
    assert!(brief.highest_met.is_none() && brief.warnings().join("").contains("served nothing"));
    let idle = stages(Level::list(&[0.01, 50.0], &[]), window(1.0, 5.0, even(1.0)), ms(10));
    assert_eq!(idle.rows().next().unwrap()[10..], ["-", "no requests"]);
}

#[test]
fn a_run_that_is_stopped_in_its_warmup_says_so_in_place_of_a_table() {
    let workload = window(60.0, 10.0, even(1.0)).workload(uniform()).unwrap();
    let mut driver = driver(&workload, Targets::default());
    driver.interrupt(ms(2500));
    let report = driver.finish();
    let said = "Nothing was measured: the run was interrupted in the warm-up, after 2.50 s and 0 requests.";
    assert_eq!((report.to_string().as_str(), report.unsent), (said, 0));
}
