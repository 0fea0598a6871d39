//! Faults that other load generators have had. A busy machine only makes things later, so times
//! are bounded tightly from below and loosely from above.

use serde_json::{Value, json};
use terrace_loadgen::load::Load;
use terrace_traces::Trace;

use crate::wire::Reply;
use crate::{Server, assert_warns, common_prefix, trace, users};

fn delta(delta: Value) -> Value {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]})
}

fn content(text: &str) -> Value {
    delta(json!({"content": text}))
}

/// The usual end of a stream for a prompt of `input` tokens.
fn ended(reply: Reply, input: usize, output: u32) -> Reply {
    let usage = json!({"prompt_tokens": input, "completion_tokens": output});
    reply
        .event(0, json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}))
        .event(0, json!({"choices": [], "usage": usage}))
        .event(0, "[DONE]")
}

fn mooncake(requests: &[(u64, u32, &[u64])]) -> Trace {
    let line = |&(ms, input, ids): &(u64, u32, &[u64])| {
        json!({"timestamp": ms, "input_length": input, "output_length": 1, "hash_ids": ids})
            .to_string()
    };
    trace(&requests.iter().map(line).collect::<Vec<_>>().join("\n"))
}

#[tokio::test]
async fn a_role_only_chunk_is_not_the_first_token() {
    let server = Server::new(|_| {
        let role = Reply::stream().event(0, delta(json!({"role": "assistant", "content": ""})));
        ended(role.event(200, content("a")).event(1200, content("b")), 8, 2)
    });
    let ttft = server.chat().ask(2).await.ttft_ms.unwrap().mean;
    assert!((200.0..1200.0).contains(&ttft), "{ttft}");
}

#[tokio::test]
async fn reasoning_and_tool_calls_count_as_output() {
    for output in [
        json!({"reasoning": "hm", "content": null}),
        json!({"reasoning_content": "hm"}),
        json!({"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}),
    ] {
        // Without usage, only chunks that are seen as output are counted.
        let server = Server::new(move |_| {
            (0..3)
                .fold(Reply::stream(), |reply, _| reply.event(0, delta(output.clone())))
                .event(0, "[DONE]")
        });
        let report = server.chat().ask(3).await;
        assert_eq!((report.completed, report.output_tokens), (1, 3));
        assert!(report.itl_ms.is_some());
        assert_warns(&report, "without usage");
    }
}

#[tokio::test]
async fn tokens_are_counted_from_usage_and_not_from_chunks() {
    let server = Server::new(|_| {
        ended(
            (0..3).fold(Reply::stream(), |reply, n| reply.event(40 * n, content("a b c d"))),
            8,
            12,
        )
    });
    let report = server.chat().ask(12).await;
    assert_eq!(report.output_tokens, 12);
    let decoding = report.e2e_ms.unwrap().mean - report.ttft_ms.unwrap().mean;
    assert!((report.tpot_ms.unwrap().mean - decoding / 11.0).abs() < 1e-3);
}

#[tokio::test]
async fn the_wait_for_the_first_token_is_no_part_of_the_gaps() {
    let report = Server::new(|request| Reply::answer(request, 500, 10)).ask(101).await;
    let (ttft, itl) = (report.ttft_ms.unwrap(), report.itl_ms.unwrap());
    assert!(ttft.mean >= 500.0);
    assert!((itl.mean * 100.0 + ttft.mean - report.e2e_ms.unwrap().mean).abs() < 1e-3);
    // With the wait among them, the gaps would average 14.85 ms.
    assert!((5.0..14.5).contains(&itl.mean), "{itl:?}");
}

#[tokio::test]
async fn the_wait_behind_a_cap_is_reported() {
    let server = Server::new(|request| Reply::answer(request, 500, 0));
    let load = Load { rate: Some(10.0), burstiness: Some(f64::INFINITY), ..users(1) };
    let run = server.run_with(Trace::uniform(4, 8, 1).unwrap(), &load, None).await;
    for (ahead, outcome) in (0..).zip(&run.outcomes) {
        assert_eq!(outcome.due.as_millis(), 100 * ahead);
        assert!(outcome.send_lag().as_millis() >= 400 * ahead);
    }
    assert!(run.report.send_lag_ms.unwrap().max >= 1200.0);
    assert!(run.report.ttft_ms.unwrap().p50 < 1200.0);
    assert_warns(&run.report, "late");
    assert_warns(&run.report, "cap of 1");
}

#[tokio::test]
async fn a_second_run_misses_the_first_runs_cache_unless_asked() {
    let mut server = Server::quick();
    let requests = || mooncake(&[(0, 600, &[1, 2])]);
    for (seed, is_shared) in [(None, false), (Some(7), true)] {
        server.settings.prompt_seed = seed;
        server.run(requests()).await;
        server.run(requests()).await;
        let prompts = server.take_prompts();
        let common = common_prefix(&prompts[0], &prompts[1]);
        assert!(if is_shared { common == 600 } else { common < 16 }, "{common}");
    }
}

#[tokio::test]
async fn prompts_have_the_traces_length_or_the_drift_is_reported() {
    let requests = || mooncake(&[(0, 1, &[1]), (0, 512, &[2]), (0, 1300, &[2, 3, 4])]);
    let report = Server::quick().run(requests()).await;
    assert_eq!((report.input_tokens, report.prompt_drift.requests), (1813, 0));

    let adds_five = Server::new(|request| {
        ended(Reply::stream().event(0, content("a")), request.prompt().len() + 5, 1)
    });
    let report = adds_five.chat().run(requests()).await;
    let drift = report.prompt_drift;
    assert_eq!(
        (report.input_tokens, drift.requests, drift.tokens, drift.largest),
        (1828, 3, 15, 5)
    );
    assert_warns(&report, "drift");
}

#[tokio::test]
async fn an_error_or_a_cut_after_some_tokens_is_a_failure() {
    type Ending = fn(Reply) -> Reply;
    let endings: [(Ending, &str); 8] = [
        (
            |reply| reply.event(0, json!({"error": {"message": "boom"}})).event(0, "[DONE]"),
            "stream_error",
        ),
        (|reply| reply.event(0, json!({"object": "error", "message": "boom"})), "stream_error"),
        (|reply| reply.raw(0, "event: error\ndata: boom\n\n"), "stream_error"),
        (|reply| reply.event(0, json!({"choices": [{"finish_reason": "abort"}]})), "stream_error"),
        (|reply| reply.event(0, "<html>"), "protocol"),
        (|reply| reply, "disconnected"),
        (|reply| reply.raw(0, "data: {\"choi"), "disconnected"),
        (
            |mut reply| {
                reply.is_cut = true;
                reply
            },
            "disconnected",
        ),
    ];
    for (ending, kind) in endings {
        let server = Server::new(move |_| {
            ending(Reply::stream().event(0, content("a")).event(0, content("b")))
        });
        let report = server.chat().ask(5).await;
        assert_eq!(
            (report.completed, report.failed, report.errors.get(kind)),
            (0, 1, Some(&1)),
            "{report:?}"
        );
        assert_eq!((report.output_tokens, report.ttft_ms, report.itl_ms), (0, None, None));
    }
}

#[tokio::test]
async fn comments_and_events_split_across_packets_are_parsed() {
    let server = Server::new(|_| {
        let event = format!(": keep-alive\r\n\r\ndata:{}\r\n\r\n", content("é"));
        let characters = event.chars().chain(event.chars());
        let reply = (1..).zip(characters).fold(Reply::stream(), |reply, (ms, c)| reply.raw(ms, c));
        reply.raw(0, ": ping\n\ndata: [DONE]")
    });
    let report = server.chat().ask(2).await;
    assert_eq!((report.completed, report.output_tokens), (1, 2));
}

#[tokio::test]
async fn arrivals_a_millisecond_apart_are_kept_apart() {
    let requests = mooncake(&[(1, 8, &[1]), (2, 8, &[2]), (9, 8, &[3]), (11, 8, &[4])]);
    let run = Server::quick().run_with(requests, &Load::default(), None).await;
    let due: Vec<_> = run.outcomes.iter().map(|outcome| outcome.due.as_micros()).collect();
    assert_eq!(due, [0, 1000, 8000, 10_000]);
    assert!(
        run.outcomes.iter().all(|outcome| outcome.sent >= outcome.due && outcome.failure.is_none())
    );
}

#[tokio::test]
async fn hash_ids_that_differ_only_above_32_bits_are_different_blocks() {
    let server = Server::quick();
    server.run(mooncake(&[(0, 512, &[1]), (0, 512, &[(1 << 32) + 1]), (0, 512, &[1])])).await;
    let prompts = server.take_prompts();
    assert_eq!(common_prefix(&prompts[0], &prompts[1]), 0);
    assert_eq!(prompts[0], prompts[2]);
}
