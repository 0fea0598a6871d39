//! The `render` routes give a router the tokens that a request would have.

use serde_json::json;

use crate::client::{tiers, with};
use crate::process::{Served, TINY};

#[tokio::test]
async fn rendered_tokens_are_those_that_the_request_caches() {
    let server = Served::new(&format!("{TINY} --threads 1 --served-model-name tiny"));
    let text = |topic: &str| format!("Tell me about {topic}. ").repeat(3);
    for (route, body) in [
        ("/v1/completions", json!({"prompt": text("owls"), "max_tokens": 1})),
        (
            "/v1/chat/completions",
            json!({"messages": [{"role": "user", "content": text("bread")}], "max_tokens": 1}),
        ),
        ("/v1/responses", json!({"input": text("chess"), "max_output_tokens": 1})),
    ] {
        let streamed = json!({"stream": true, "stream_options": {"include_usage": true}});
        let reply = server.post(&format!("{route}/render"), with(body.clone(), streamed)).await;
        let rendered = if route == "/v1/completions" { &reply[0] } else { &reply };
        assert_eq!(rendered["model"], "tiny");
        let (lookup, count) = (
            json!({"prompt": rendered["token_ids"]}),
            rendered["token_ids"].as_array().unwrap().len() as u64,
        );
        let cached = async || tiers(&server.post("/v1/kv/lookup", lookup.clone()).await["cached"]);
        assert!(cached().await[0] < count / 16 * 16, "{route}");
        let usage = server.post(route, body).await["usage"].take();
        assert_eq!(usage["total_tokens"], count + 1);
        assert_eq!(cached().await[0], count / 16 * 16, "{route}");
    }
    let several = server.post("/v1/completions/render", json!({"prompt": [[1, 2], [3]], "n": 2}));
    let several = several.await;
    let ids: Vec<_> = several.as_array().unwrap().iter().map(|it| &it["token_ids"]).collect();
    assert_eq!(ids, [&json!([1, 2]), &json!([3])]);
}

#[tokio::test]
async fn rendering_obeys_keys_and_limits_and_uses_up_no_seed() {
    let flags = format!("{TINY} --threads 1 --api-key key --seed 1 --max-model-len 128");
    let (server, other) = (Served::new(&flags), Served::new(&flags));
    let client = server.authorized("Bearer key");
    let body = |text: &str| json!({"prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 8});
    for route in ["/v1/completions/render", "/v1/chat/completions/render"] {
        server.refused(401, route, body("a")).await;
        client.refused(404, route, with(body("a"), json!({"model": "other"}))).await;
        client.refused(400, route, json!({})).await;
        let error = client.refused(400, route, body(&"a b ".repeat(200))).await;
        assert_eq!(error["code"], "context_length_exceeded");
        client.post(route, body("a")).await;
    }
    server.refused(401, "/v1/responses/render", json!({"input": "a"})).await;
    client.post("/v1/responses/render", json!({"input": "a"})).await;
    let sampled = json!({"prompt": "a", "temperature": 2, "ignore_eos": true});
    assert_eq!(
        client.complete(sampled.clone()).await["choices"],
        other.authorized("Bearer key").complete(sampled).await["choices"]
    );
}
