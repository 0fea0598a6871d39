//! Several servers, passes over the wire, and a trace's own text.

use std::collections::HashSet;

use serde_json::{Value, json};
use terrace_loadgen::client::Endpoint;
use terrace_loadgen::load::Load;
use terrace_loadgen::prompt::SendText;
use terrace_loadgen::replay::Replay;
use terrace_loadgen::report::Report;
use terrace_scheduler::Routing;
use terrace_traces::Trace;
use terrace_traces::read::{self, ReadOptions, Source};

use crate::wire::{self, Reply, Request};
use crate::{Server, assert_warns, common_prefix, settings, trace, users};

/// Conversations whose turns are sent one after another, each with 2,048 tokens more.
fn conversations(count: usize, turns: usize) -> Trace {
    let mut file = json!({"terrace_trace": 1, "timed": false, "block_size": 2048}).to_string();
    for id in 0..count * turns {
        let turn = id % turns;
        let line = json!({
            "input_tokens": 2048 * (turn + 1), "output_tokens": 1, "id": id,
            "blocks": (id - turn..=id).collect::<Vec<_>>(), "after": (turn > 0).then(|| id - 1),
        });
        file += &format!("\n{line}");
    }
    trace(&file)
}

async fn run_on(servers: &[Server], routing: Routing, trace: Trace, load: Load) -> Report {
    let mut settings = servers[0].settings.clone();
    settings.connection.urls =
        servers.iter().map(|s| s.settings.connection.urls[0].clone()).collect();
    settings.routing = routing;
    let replay = Replay::connect(&settings, None).await.unwrap();
    replay.run(load.workload(trace).unwrap(), std::future::pending(), &mut ()).await
}

#[tokio::test]
async fn cache_aware_routing_keeps_conversations_together_and_round_robin_does_not() {
    for (routing, conversations_on_each) in [(Routing::CacheAware, 2), (Routing::RoundRobin, 4)] {
        let servers = [Server::quick(), Server::quick()];
        let report = run_on(&servers, routing, conversations(4, 2), users(1)).await;
        for (server, part) in servers.iter().zip(&report.servers) {
            let prompts = server.take_prompts();
            let openings: HashSet<_> = prompts.iter().map(|prompt| &prompt[..2048]).collect();
            assert_eq!((prompts.len(), openings.len()), (4, conversations_on_each), "{routing:?}");
            assert_eq!(part.input_tokens as usize, prompts.iter().map(Vec::len).sum::<usize>());
            assert_eq!(part.url, format!("http://{}", server.settings.connection.urls[0]));
        }
    }
}

#[tokio::test]
async fn the_least_loaded_server_is_the_one_that_answers_sooner() {
    let servers = [Server::new(|request| Reply::answer(request, 3000, 0)), Server::quick()];
    let requests = Trace::uniform(20, 8, 1).unwrap();
    let report = run_on(&servers, Routing::LeastLoaded, requests, users(2)).await;
    assert_eq!(report.servers.iter().map(|part| part.requests).collect::<Vec<_>>(), [1, 19]);
}

#[tokio::test]
async fn each_pass_shares_what_the_trace_does_and_nothing_with_another_pass() {
    let file = r#"{"terrace_trace":1,"block_size":16}
        {"arrival_s":0,"input_tokens":40,"output_tokens":1,"blocks":[0,1]}
        {"arrival_s":0.01,"input_tokens":41,"output_tokens":1,"blocks":[0,2]}"#;
    let server = Server::quick();
    let load = Load { duration_s: Some(1.0), speed: Some(1.0), ..users(1) };
    let report = server.run_with(trace(file), &load, None).await.report;
    let prompts = server.take_prompts();
    assert!(prompts.len() >= 4 && prompts.len() as u64 == report.requests, "{report}");
    assert!(prompts.chunks_exact(2).all(|pass| common_prefix(&pass[0], &pass[1]) == 16));
    let openings: HashSet<_> = prompts.iter().map(|prompt| &prompt[..16]).collect();
    assert_eq!(openings.len(), prompts.len().div_ceil(2));
    assert_eq!(report.expected_cached_tokens, 16 * (report.requests / 2));
}

fn with_text(server: &mut Server, lines: &[Value]) -> Trace {
    let file: String = lines.iter().map(|line| format!("{line}\n")).collect();
    let options = ReadOptions { keep_text: true, ..ReadOptions::default() };
    let (trace, _) = read::read(Source::Bytes(file.as_bytes()), &options, None).unwrap();
    server.settings.send_text = Some(SendText::of(&trace).unwrap());
    trace
}

fn chat() -> Value {
    json!({
        "model": "theirs", "max_tokens": 3, "temperature": 0.5,
        "tools": [{"type": "function", "function": {"name": "ls", "parameters": {}}}],
        "messages": [
            {"role": "user", "content": "What \"is\" here?\n"},
            {"role": "assistant", "content": null, "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "é.txt"},
        ],
    })
}

#[tokio::test]
async fn text_is_sent_word_for_word_with_its_tools_and_may_end_by_itself() {
    let call = json!({"choices": [{"delta": {"tool_calls": [{"index": 0}]}, "finish_reason": "tool_calls"}]});
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 900, "completion_tokens": 2}});
    let mut server =
        Server::new(move |_| Reply::stream().event(0, &call).event(0, &usage).event(0, "[DONE]"));
    server.settings.extra_body = json!({"temperature": 0}).as_object().cloned().unwrap();
    let requests = with_text(&mut server, &[chat(), chat()]);
    let report = server.run(requests.clone()).await;
    let seen = server.take_seen();
    let (body, wanted) = (&seen[0].body, chat());
    assert_eq!(seen[0].path, "/v1/chat/completions");
    assert_eq!([&body["messages"], &body["tools"]], [&wanted["messages"], &wanted["tools"]]);
    assert_eq!(json!([body["model"], body["max_tokens"], body["temperature"]]), json!(["m", 3, 0]));
    assert!(body.get("ignore_eos").is_none());
    assert_eq!((report.tool_call_answers, &report.warnings[..]), (Some(2), &[][..]));
    // The second prompt repeats the first, which the server counts as 900 tokens.
    assert!((450..900).contains(&report.expected_cached_tokens), "{report}");

    server.run(requests).await;
    let salts =
        [&seen[0], &seen[1], &server.take_seen()[0]].map(|r| r.body["cache_salt"].to_string());
    assert!(salts[0] == salts[1] && salts[0] != salts[2], "{salts:?}");
}

#[tokio::test]
async fn text_that_comes_again_starts_with_a_mark_of_its_pass() {
    let mut server = Server::quick();
    let requests = with_text(&mut server, &[json!({"prompt": "Once upon", "max_tokens": 1})]);
    let replay = Replay::connect(&server.settings, None).await.unwrap();
    let looping = Load { duration_s: Some(0.5), ..users(1) };
    for load in [looping, users(1)] {
        replay.run(load.workload(requests.clone()).unwrap(), std::future::pending(), &mut ()).await;
    }
    let prompts = server.take_prompts();
    assert_eq!(prompts[0], ["Once", "upon"]);
    assert!(prompts.len() > 2 && prompts[1..].iter().all(|prompt| prompt[1..] == prompts[0]));
    assert_eq!(prompts.iter().collect::<HashSet<_>>().len(), prompts.len());
}

#[tokio::test]
async fn text_that_is_missing_or_has_no_route_is_named() {
    let refusal = SendText::of(&conversations(1, 1)).unwrap_err().0;
    assert!(refusal.contains("holds no prompts") && refusal.contains("gen_ai.input.messages"));
    let mut server = Server::quick();
    let counted = |prompt: Value| json!({"timestamp": 0, "input_length": 5, "output_length": 1, "hash_ids": [1], "prompt": prompt});
    let requests = with_text(&mut server, &[counted("a b".into()), counted(Value::Null)]);
    assert_warns(&server.run(requests).await, "1 requests have no text");
    assert_eq!(server.take_prompts().iter().map(Vec::len).collect::<Vec<_>>(), [2, 5]);

    with_text(&mut server, &[chat()]);
    server.settings.connection.endpoint = Some(Endpoint::Completions);
    let error = Replay::connect(&server.settings, None).await.err().unwrap().to_string();
    assert!(error.contains("messages need --endpoint chat"), "{error}");
}

#[tokio::test]
async fn cached_tokens_are_read_under_the_names_of_llama_cpp_and_deepseek() {
    let usage = json!({"prompt_tokens": 8, "completion_tokens": 1});
    for last in [
        json!({"usage": usage, "timings": {"cache_n": 5, "prompt_n": 3}}),
        json!({"usage": {"prompt_tokens": 8, "prompt_cache_hit_tokens": 5}, "timings": "other"}),
    ] {
        let token = json!({"choices": [{"text": "a", "finish_reason": "length"}]});
        let server = Server::new(move |_| {
            Reply::stream().event(0, &token).event(0, &last).event(0, "[DONE]")
        });
        assert_eq!(server.ask(1).await.cached_tokens, Some(5));
    }
}

#[tokio::test]
async fn llama_cpp_counts_tokens_by_its_own_routes_and_gets_a_mark_for_a_salt() {
    // A token for each word, and a template of three before the message and two after it.
    let ids = |text: &str| -> Vec<u32> {
        let id =
            |word: &str| word.bytes().fold(7_u32, |id, byte| id.wrapping_mul(31) ^ u32::from(byte));
        text.split_whitespace().map(id).collect()
    };
    let script = move |request: Request| match request.path.as_str() {
        "/v1/models" => Reply::plain(
            200,
            json!({"data": [{"id": "m", "owned_by": "llamacpp", "meta": {"n_ctx": 30}}]}),
        ),
        "/tokenize" => Reply::plain(
            200,
            json!({"tokens": ids(request.body["content"].as_str().unwrap_or(""))}),
        ),
        "/apply-template" => Reply::plain(
            200,
            json!({"prompt": format!("<a> <b> <c> {} <d> <e>", request.prompt().join(" "))}),
        ),
        _ => Reply::answer(&request, 0, 0),
    };
    let server = Server {
        settings: settings(wire::serve(|socket| socket, script).unwrap()),
        ..Server::quick()
    };
    let mut server = server.chat();
    let report = server.run(Trace::uniform(2, 40, 1).unwrap()).await;
    // The scripted usage leaves the template out.
    assert_eq!((report.input_tokens, report.expected_cached_tokens), (2 * 35, 3));
    assert_warns(&report, "--shrink-to 30");

    let requests = with_text(&mut server, &[json!({"prompt": "one two", "max_tokens": 1})]);
    assert_eq!(server.run(requests.clone()).await.input_tokens, 3);
    server.settings.prompt_seed = Some(0);
    assert_eq!(server.run(requests).await.input_tokens, 2);
}

#[tokio::test]
async fn a_server_that_repeats_the_text_in_its_errors_is_not_quoted() {
    type Script = fn(&Request) -> Reply;
    let replies: [(&str, Script); 3] = [
        ("http_400", |request| Reply::plain(400, &request.body)),
        ("stream_error", |request| Reply::stream().event(0, json!({"error": request.body}))),
        ("protocol", |request| Reply::stream().event(0, &request.body["prompt"])),
    ];
    for (kind, reply) in replies {
        let mut server = Server::new(reply);
        let requests = with_text(&mut server, &[json!({"prompt": "SECRET", "max_tokens": 1})]);
        let run = server.run_with(requests, &users(1), None).await;
        let told = format!("{:?} {:?}", run.report, run.outcomes);
        assert!(run.report.errors[kind] == 1 && !told.contains("SECRET"), "{told}");
    }
}

#[tokio::test]
async fn a_server_that_fails_at_once_is_passed_over_unless_the_request_is_at_fault() {
    for (status, is_passed_over) in [(500, true), (429, true), (404, true), (400, false)] {
        let servers = [Server::new(move |_| Reply::plain(status, "no")), Server::quick()];
        let requests = Trace::uniform(20, 8, 1).unwrap();
        let report = run_on(&servers, Routing::LeastLoaded, requests, users(1)).await;
        assert_eq!(report.failed < 5, is_passed_over, "{status}: {report}");
    }
}

#[tokio::test]
async fn users_pause_only_if_every_server_fails() {
    let broken = || Server::new(|_| Reply::plain(500, "no"));
    let load = Load { duration_s: Some(0.95), ..users(40) };
    let run = async |servers: [Server; 2]| {
        run_on(&servers, Routing::RoundRobin, Trace::uniform(99, 8, 1).unwrap(), load.clone()).await
    };
    // Each of the 20 users whose first request fails goes on to the server that works.
    let report = run([broken(), Server::new(|request| Reply::answer(request, 1000, 0))]).await;
    assert_eq!((report.failed, report.completed), (20, 40), "{report}");
    let report = run([broken(), broken()]).await;
    assert!(report.failed < 120, "{report}");
}
