//! Prompts have the trace's lengths and sharing, however their tokens come to be known.

use std::collections::HashSet;
use std::sync::Mutex;

use serde_json::json;
use terrace_loadgen::prompt::{PromptFormat, Tokenizer};
use terrace_traces::synth::{Kind, Synth};
use terrace_traces::{Request, Trace};

use crate::wire::{self, Reply};
use crate::{Server, assert_warns, common_prefix, users};

/// Ids below 256 are bytes, 256 is a special token, and any other N is ` tN`. Its chat template
/// trims the message, as Llama 3's does.
struct Toy;

const START: u32 = 256;

impl Tokenizer for Toy {
    fn vocab_size(&self) -> u32 {
        600
    }

    fn is_ordinary(&self, id: u32) -> bool {
        id != START
    }

    fn decode(&self, ids: &[u32]) -> Result<String, String> {
        let text =
            |&id: &u32| u8::try_from(id).map_or(format!(" t{id}"), |byte| char::from(byte).into());
        Ok(ids.iter().map(text).collect())
    }

    fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, String> {
        let mut ids = Vec::from_iter(add_special.then_some(START));
        let mut rest = text;
        while let Some(byte) = rest.bytes().next() {
            let word = rest.strip_prefix(" t").and_then(|rest| rest.get(..3)?.parse().ok());
            let word = word.filter(|id| (START + 1..600).contains(id));
            ids.push(word.unwrap_or(byte.into()));
            rest = &rest[if word.is_some() { 5 } else { 1 }..];
        }
        Ok(ids)
    }

    fn encode_chat(&self, text: &str) -> Result<Vec<u32>, String> {
        self.encode(&format!("<system>Be brief.<user>{}<bot>", text.trim()), true)
    }
}

fn tokens(request: &wire::Request) -> Vec<u32> {
    let body = &request.body;
    match (body["prompt"].as_str(), body["messages"][0]["content"].as_str()) {
        (Some(text), _) => Toy.encode(text, body["add_special_tokens"] != false).unwrap(),
        (_, Some(text)) => Toy.encode_chat(text).unwrap(),
        _ => serde_json::from_value(body["prompt"].clone()).unwrap(),
    }
}

/// A server with the toy tokenizer and a prefix cache in blocks of 8 tokens.
fn caching_server() -> Server {
    let cache = Mutex::new(HashSet::new());
    let generate = move |request: &wire::Request| {
        let (tokens, mut cache) = (tokens(request), cache.lock().unwrap());
        let ends = || (8..=tokens.len()).step_by(8);
        let cached =
            ends().take_while(|&end| end < tokens.len() && cache.contains(&tokens[..end])).last();
        cache.extend(ends().map(|end| tokens[..end].to_vec()));
        let usage = json!({
            "prompt_tokens": tokens.len(),
            "completion_tokens": request.max_tokens(),
            "prompt_tokens_details": {"cached_tokens": cached.unwrap_or(0)},
        });
        Reply::stream().event(
            0,
            json!({"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}),
        )
    };
    Server::with_routes(generate, |request| match request.path.as_str() {
        "/tokenize" => Reply::plain(200, json!({"tokens": tokens(request)})),
        _ => {
            Reply::plain(200, "vllm:cache_config_info{mamba_block_size=\"4\",block_size=\"8\"} 1\n")
        }
    })
}

/// Conversations with shared openings, some of them repeated whole, in blocks of 12 tokens.
fn conversations() -> Trace {
    let chat = Synth {
        requests: 30,
        think_s: 0.0,
        rate: 0.1,
        system_tokens: 50,
        message_tokens: 20,
        output_tokens: 10,
        block_size: 12,
        ..Synth::new(Kind::Chat)
    };
    let repeat = r#"{"input_tokens":45,"output_tokens":1,"blocks":[1,2,3,4]}"#;
    let header = r#"{"terrace_trace":1,"timed":false,"block_size":12}"#;
    let repeats = crate::trace(&[header, repeat, repeat].join("\n"));
    let repeats = repeats.retime(terrace_traces::Arrivals::new(1.0, 1.0, 0).unwrap());
    Trace::merge(vec![chat.generate().unwrap().without_turns(), repeats]).unwrap()
}

#[tokio::test]
async fn any_two_prompts_share_exactly_the_blocks_that_the_trace_names() {
    let trace = conversations();
    let shared = |one: &Request, other: &Request| {
        (12 * common_prefix(&one.blocks, &other.blocks)).min(one.input_tokens as usize)
    };
    for tokenizer in [Some(&Toy as &dyn Tokenizer), None] {
        let server = Server::quick();
        server.run_with(trace.clone(), &users(1), tokenizer).await;
        let prompts = server.take_prompts();
        assert!(prompts.iter().flatten().all(|token| *token != START.to_string()));
        for (at, request) in trace.requests().iter().enumerate() {
            assert_eq!(prompts[at].len(), request.input_tokens as usize);
            for (earlier, prompt) in trace.requests()[..at].iter().zip(&prompts) {
                assert_eq!(common_prefix(&prompts[at], prompt), shared(request, earlier));
            }
        }
    }
}

#[tokio::test]
async fn lengths_and_expected_hits_are_the_servers_for_every_kind_of_prompt() {
    for tokenizer in [Some(&Toy as &dyn Tokenizer), None] {
        for kind in ["ids", "text", "chat"] {
            let mut server =
                if kind == "chat" { caching_server().chat() } else { caching_server() };
            server.settings.prompt_format = (kind == "text").then_some(PromptFormat::Text);
            // Prompts that part within the template's tokens differ after it only by chance.
            server.settings.prompt_seed = Some(1);
            let run = server.run_with(conversations(), &users(1), tokenizer).await;
            assert_eq!(server.take_seen()[0].body["prompt"].is_array(), kind == "ids");
            assert!(run.report.cached_tokens.unwrap() > run.report.input_tokens / 2);
            for outcome in run.outcomes {
                assert_eq!(outcome.input_tokens, Some(outcome.trace_input_tokens), "{kind}");
                assert_eq!(outcome.cached_tokens, Some(outcome.expected_cached_tokens), "{kind}");
            }
        }
    }
}

#[tokio::test]
async fn a_prompt_shorter_than_the_chat_template_is_sent_and_its_drift_reported() {
    let server = caching_server().chat();
    let report =
        server.run_with(Trace::uniform(1, 3, 1).unwrap(), &users(1), Some(&Toy)).await.report;
    assert_eq!((report.completed, report.prompt_drift.tokens), (1, 28));
    assert_warns(&report, "drift");
}
