//! Agreement with `transformers` in float32. `fixtures/make.py` wrote the reference values.

use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::process::{Served, TINY};

const TOLERANCE: f64 = 0.05;

#[derive(Deserialize)]
struct Reference {
    prompts: Vec<Prompt>,
    chats: Vec<Value>,
}

#[derive(Deserialize)]
struct Prompt {
    text: String,
    prompt_tokens: usize,
    /// The prompt, and then its greedy continuation.
    ids: Vec<u32>,
    /// Of each of those but the first.
    logprobs: Vec<f64>,
}

pub(crate) fn mean_difference(found: &[Value], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let differences = found.iter().zip(expected).map(|(a, b)| (a.as_f64().unwrap() - b).abs());
    differences.sum::<f64>() / found.len() as f64
}

fn logprobs(reply: &Value) -> &[Value] {
    reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()
}

pub(crate) async fn prompt_logprobs(server: &Served, ids: &[u32]) -> Vec<Value> {
    let body = json!({"prompt": ids, "echo": true, "logprobs": 0, "max_tokens": 0});
    logprobs(&server.complete(body).await)[1..].to_vec()
}

async fn check_tokens(server: &Served, reference: &Reference) {
    for Prompt { text, prompt_tokens, ids, .. } in &reference.prompts {
        let tokens = server.post("/tokenize", json!({"prompt": text})).await["tokens"].take();
        assert_eq!(tokens, json!(ids[..*prompt_tokens]));
        let decoded = server.post("/detokenize", json!({"tokens": tokens})).await;
        assert!(decoded["prompt"].as_str().unwrap().ends_with(text));
    }
    for chat in &reference.chats {
        let body = json!({"messages": chat["messages"], "max_tokens": 1});
        assert_eq!(server.post("/tokenize", body.clone()).await["tokens"], chat["ids"]);
        let reply = server.post("/v1/chat/completions", body).await;
        assert_eq!(reply["usage"]["prompt_tokens"], chat["ids"].as_array().unwrap().len());
    }
}

#[tokio::test]
async fn smollm2_agrees_alone_in_a_batch_in_chunks_and_from_the_cache() {
    let Some(folder) = crate::smol().await else { return };
    let reference: Reference = serde_json::from_str(include_str!("fixtures/smol.json")).unwrap();
    let whole = Served::new(&format!("{folder} --max-num-batched-tokens 4096"));
    let chunked = Served::new(&format!("{folder} --max-num-batched-tokens 100"));
    check_tokens(&whole, &reference).await;

    let together =
        join_all(reference.prompts.iter().map(|prompt| prompt_logprobs(&chunked, &prompt.ids)))
            .await;
    for (prompt, together) in reference.prompts.iter().zip(together) {
        let (alone, len) = (prompt_logprobs(&whole, &prompt.ids).await, prompt.prompt_tokens);
        assert_eq!(alone, together, "the CPU sums in one order, whatever the batch");
        let (text, output) = (&prompt.text, prompt.ids.len() - len);
        let body = json!({"prompt": text, "logprobs": 0, "temperature": 0, "max_tokens": output});
        let reply = whole.complete(body).await;
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], (len - 1) / 16 * 16);
        let differences = [
            mean_difference(&alone, &prompt.logprobs),
            mean_difference(logprobs(&reply), &prompt.logprobs[len - 1..]),
        ];
        println!("{len} tokens: mean difference scored and decoded {differences:.4?}");
        assert!(differences.iter().all(|&difference| difference <= TOLERANCE));
    }
}

#[tokio::test]
async fn a_sharded_untied_model_with_llama3_rope_and_a_template_that_adds_bos_agrees() {
    let reference: Reference = serde_json::from_str(include_str!("fixtures/tiny.json")).unwrap();
    let (server, prompt) = (Served::new(&format!("{TINY} --block-size 7")), &reference.prompts[0]);
    check_tokens(&server, &reference).await;
    let difference =
        mean_difference(&prompt_logprobs(&server, &prompt.ids).await, &prompt.logprobs);
    assert!(difference <= TOLERANCE / 5.0, "{difference}");
}
