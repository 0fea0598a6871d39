//! Hints ahead of requests, and hits by tier.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use terrace_loadgen::load::Load;
use terrace_loadgen::replay::Replay;
use terrace_loadgen::report::{HintReport, HitTokens, Outcome, Report, Targets};
use terrace_traces::Trace;

use crate::virtual_time::driver;
use crate::wire::{Reply, Request};
use crate::{Server, assert_warns, trace, users};

const CONVERSATIONS: &str = r#"{"terrace_trace":1}
    {"arrival_s":0,"input_tokens":8,"output_tokens":1,"id":0}
    {"arrival_s":0.25,"input_tokens":8,"output_tokens":1,"id":1}
    {"arrival_s":1,"input_tokens":8,"output_tokens":1,"after":0,"think_s":2}
    {"arrival_s":1,"input_tokens":8,"output_tokens":1,"after":1,"think_s":0.125,"id":3}
    {"arrival_s":1,"input_tokens":8,"output_tokens":1,"after":3,"think_s":0}
    {"arrival_s":8,"input_tokens":8,"output_tokens":1}
    {"arrival_s":8.125,"input_tokens":8,"output_tokens":1}"#;

fn hinted(load: Load) -> Load {
    Load { hint_lead_ms: Some(500.0), ..load }
}

/// The request and the millisecond of each hint, if an answer takes a second.
fn hints_in_virtual_time(load: Load) -> (Vec<(usize, u128)>, HintReport) {
    let workload = hinted(load).workload(trace(CONVERSATIONS)).unwrap();
    let mut driver = driver(&workload, Targets::default());
    let (mut flights, mut sent) = (Vec::new(), Vec::new());
    for now in (0..20_000).map(Duration::from_millis) {
        for outcome in flights.extract_if(.., |outcome: &mut Outcome| outcome.end == now) {
            driver.end(&outcome);
        }
        while let Some(outcome) = driver.next_request(now) {
            flights.push(Outcome { end: now + Duration::from_secs(1), ..outcome });
        }
        let hints = std::iter::from_fn(|| driver.next_hint(now));
        sent.extend(hints.map(|hint| (hint.request, now.as_millis())));
    }
    assert!(driver.is_done());
    (sent, driver.finish().hints.unwrap())
}

#[test]
fn hints_go_on_through_the_passes_and_are_counted_in_the_window() {
    // A pass takes 8.125 s and a sixth of that.
    let load = Load { warmup_s: Some(9.0), duration_s: Some(3.0), ..Load::default() };
    let (sent, report) = hints_in_virtual_time(load);
    assert_eq!(sent[5..], [(7, 8980), (8, 9230), (10, 10_730)]);
    assert_eq!((report.sent, report.short_notice), (3, 1));
}

#[test]
fn a_hint_goes_one_lead_ahead_or_as_soon_as_the_time_is_known() {
    let (sent, report) = hints_in_virtual_time(Load::default());
    assert_eq!(sent, [(1, 0), (3, 1250), (2, 2500), (5, 7500), (6, 7625)]);
    assert_eq!((report.sent, report.short_notice, report.without_notice), (5, 2, 2));
}

#[test]
fn a_cap_on_requests_does_not_hold_hints_back() {
    let (sent, _) = hints_in_virtual_time(Load { speed: Some(1.0), ..users(1) });
    assert_eq!(sent[sent.len() - 2..], [(5, 7500), (6, 7625)]);
}

#[test]
fn users_hint_only_the_turns_that_they_think_about() {
    let (sent, report) = hints_in_virtual_time(users(2));
    assert_eq!(sent, [(3, 1000), (2, 2500)]);
    assert_eq!(report.without_notice, 5);
    let workload = hinted(users(2)).workload(trace(CONVERSATIONS)).unwrap();
    assert!(workload.warnings()[0].contains("only turns with a think time"));

    for load in
        [Load { ignore_turns: true, ..users(2) }, Load { max_think_s: Some(0.0), ..users(2) }]
    {
        let error = hinted(load).workload(trace(CONVERSATIONS)).unwrap_err().to_string();
        assert!(error.contains("known ahead") && error.contains("--concurrency"), "{error}");
    }
}

#[test]
fn a_lead_must_be_a_sensible_time() {
    for ms in [0.0, -1.0, f64::NAN, 1e300] {
        let load = Load { hint_lead_ms: Some(ms), ..Load::default() };
        let error = load.workload(trace(CONVERSATIONS)).unwrap_err().to_string();
        assert!(error.contains("--hint-lead-ms"), "{error}");
    }
}

/// A server that answers hints by `hint`, and requests by `generate`.
fn hinted_server(
    generate: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    hint: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> Server {
    Server::with_routes(generate, move |request| match request.path.as_str() {
        "/v1/kv/prefetch" => hint(request),
        _ => Reply::plain(404, "{}"),
    })
}

fn at_once(request: &Request) -> Reply {
    Reply::answer(request, 0, 0)
}

/// Five requests, evenly spaced from time zero, so four hints.
async fn run_five(server: &Server) -> Report {
    let load =
        hinted(Load { rate: Some(100.0), burstiness: Some(f64::INFINITY), ..Load::default() });
    server.run_with(Trace::uniform(5, 8, 1).unwrap(), &load, None).await.report
}

#[tokio::test]
async fn a_hint_has_the_prompt_the_model_and_the_salt_of_its_request() {
    for key in ["prompt", "messages"] {
        let hints = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&hints);
        let mut server = hinted_server(at_once, move |hint| {
            log.lock().unwrap().push(hint.body.clone());
            Reply::plain(200, "{}")
        });
        server.settings.extra_body.insert("cache_salt".into(), json!("pepper"));
        let server = if key == "messages" { server.chat() } else { server };
        let report = run_five(&server).await;

        let expected = server.take_seen().into_iter().map(|request| {
            json!({"model": "m", "cache_salt": "pepper", key: request.body[key], "ttl_s": 0.725})
        });
        let hints = hints.lock().unwrap();
        assert_eq!((hints.len(), expected.filter(|hint| hints.contains(hint)).count()), (4, 4));
        let json = serde_json::to_value(&report).unwrap();
        assert_eq!((&json["hints"]["sent"], &json["hints"]["failed"]), (&json!(4), &json!(0)));
        assert!(json["hints"]["note"].as_str().unwrap().contains("foreknowledge"));
        assert!(report.to_string().contains("foreknowledge"));
    }
}

#[tokio::test]
async fn no_request_waits_for_a_hint_and_failed_hints_are_counted() {
    // Hints are answered only once every request has come.
    let requests = Arc::new((Mutex::new(0), Condvar::new()));
    let seen = Arc::clone(&requests);
    let generate = move |request: &Request| {
        *requests.0.lock().unwrap() += 1;
        requests.1.notify_all();
        at_once(request)
    };
    let server = hinted_server(generate, move |_| {
        drop(seen.1.wait_while(seen.0.lock().unwrap(), |count| *count < 5));
        Reply::plain(503, r#"{"error":{"message":"busy"}}"#)
    });
    let report = run_five(&server).await;
    assert_eq!((report.completed, report.failed), (5, 0));
    assert_warns(&report, "4 of 4 hints failed, the first with http_503: busy");
}

#[tokio::test]
async fn a_hint_that_is_never_answered_does_not_hang_the_run() {
    let mut server = hinted_server(at_once, |_| Reply::stream().raw(3_600_000, "{}"));
    server.settings.timeout_s = Some(0.2);
    assert_warns(&run_five(&server).await, "4 of 4 hints failed, the first with timeout");
}

#[tokio::test]
async fn a_server_without_the_route_is_an_error_only_if_there_are_hints() {
    let replay = Replay::connect(&Server::quick().settings, None).await.unwrap();
    replay.check_hints(&Load::default()).await.unwrap();
    let error = replay.check_hints(&hinted(Load::default())).await.unwrap_err().to_string();
    for part in ["--hint-lead-ms", "/v1/kv/prefetch", "404"] {
        assert!(error.contains(part), "{error}");
    }
}

#[tokio::test]
async fn hits_by_tier_are_summed_where_the_server_gives_them() {
    let report_with = async |hit_tokens: Value| {
        let details = json!({"cached_tokens": 10, "hit_tokens": hit_tokens});
        let server = Server::new(move |_| {
            let choices = json!([{"text": "a", "finish_reason": "length"}]);
            let usage = json!({"prompt_tokens_details": details});
            Reply::stream().event(0, json!({"choices": choices, "usage": usage})).event(0, "[DONE]")
        });
        server.run(Trace::uniform(2, 16, 1).unwrap()).await
    };
    let ours = report_with(json!({"device": 1, "host": 2, "remote": 3, "disk": 4})).await;
    assert_eq!(ours.hit_tokens, Some(HitTokens { device: 2, host: 4, remote: 6, disk: 8 }));
    let other = report_with(json!(10)).await;
    assert_eq!((other.cached_tokens, other.hit_tokens), (Some(20), None));
    let json = serde_json::to_value(Server::quick().ask(1).await).unwrap();
    assert_eq!((json.get("hit_tokens"), json.get("hints")), (None, None));
}
