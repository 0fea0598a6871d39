//! The Messages and the Responses API. `tests/python/test_dialects.py` has their official clients.

use serde_json::{Value, json};
use terrace_server::ApiKeys;

use crate::client::{Client, prompt, tiers, with};
use crate::formats::{XML, parameters};
use crate::process::{Served, TINY};
use crate::scripted::Setup;

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

async fn calling() -> Client {
    XML.saying(&format!("{}{}", XML.calling, XML.stops[0])).await
}

/// The events of a stream, each of which must have its type as its name.
async fn events(client: &Client, path: &str, body: Value) -> Vec<Value> {
    let text = client.send(path, &with(body, json!({"stream": true}))).await.text().await.unwrap();
    let event = |lines: &str| {
        let (name, data) = lines.split_once("\ndata: ").unwrap_or_else(|| panic!("{lines}"));
        let event: Value = data.parse().unwrap();
        assert_eq!(event["type"].as_str(), name.strip_prefix("event: "));
        event
    };
    text.split_terminator("\n\n").filter(|lines| !lines.starts_with(':')).map(event).collect()
}

/// The types of `events`, with each run of one type as one.
fn outline(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ").replace("response.", "").replace("content_block_", "")
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn message(more: Value) -> Value {
    let tools = json!([{"name": "f", "input_schema": parameters(), "cache_control": {"type": "ephemeral"}}]);
    with(
        json!({"messages": [{"role": "user", "content": "?"}], "tools": tools, "max_tokens": 1 << 30}),
        more,
    )
}

fn response(more: Value) -> Value {
    let tools = json!([{"type": "function", "name": "f", "parameters": parameters()}]);
    with(json!({"input": "?", "tools": tools}), more)
}

/// The tokens of the second turn as a chat completion.
async fn tokens_of_second_turn(client: &Client) -> Value {
    let call = json!({"function": {"name": "f", "arguments": r#"{"city": "12", "days": [1, 2]}"#}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "42"},
    ]);
    let tools = [crate::tools::tool("f", parameters())];
    client.post("/tokenize", json!({"messages": messages, "tools": tools})).await["count"].take()
}

#[tokio::test]
async fn a_message_has_the_same_blocks_whole_and_streamed() {
    let client = calling().await;
    let mut whole = client.post(MESSAGES, message(json!({}))).await;
    assert!(whole["content"][2]["id"].take().as_str().unwrap().starts_with("toolu_"));
    let expected = json!([
        {"type": "thinking", "thinking": "Hm.", "signature": "terrace"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": null, "name": "f", "input": {"city": "12", "days": [1, 2]}},
    ]);
    assert_eq!((&whole["content"], &whole["stop_reason"]), (&expected, &json!("tool_use")));

    let events = events(&client, MESSAGES, message(json!({}))).await;
    assert_eq!(
        outline(&events),
        format!("message_start {}message_delta message_stop", "start delta stop ".repeat(3))
    );
    let texts =
        ["thinking", "text", "partial_json"].map(|key| joined(&events, &format!("/delta/{key}")));
    assert_eq!(texts, ["Hm.", "Wait.", r#"{"city": "12", "days": [1, 2]}"#]);
    assert_eq!(joined(&events, "/delta/stop_reason"), "tool_use");
    assert_eq!(events[events.len() - 2]["usage"], whole["usage"]);
}

#[tokio::test]
async fn a_message_says_why_it_ended() {
    let client = calling().await;
    for (more, reason, stop) in [
        (json!({"stop_sequences": ["x", "2"]}), "stop_sequence", json!("2")),
        (json!({"max_tokens": 52}), "max_tokens", json!(null)),
    ] {
        let reply = client.post(MESSAGES, message(more)).await;
        assert_eq!((&reply["stop_reason"], &reply["stop_sequence"]), (&json!(reason), &stop));
        assert!(reply["content"][2]["input"].is_object(), "{reply}");
    }
    let client = XML.saying("blue<|im_end|>").await;
    let started =
        json!([{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is"}]);
    for more in [json!({"messages": started}), json!({"thinking": {"type": "disabled"}})] {
        let reply = client.post(MESSAGES, message(more)).await;
        assert_eq!(reply["content"], json!([{"type": "text", "text": "blue"}]));
        assert_eq!(reply["stop_reason"], "end_turn");
    }
}

#[tokio::test]
async fn a_message_that_is_sent_back_gives_the_prompt_of_a_chat_and_hits_the_cache() {
    let client = calling().await;
    let content = client.post(MESSAGES, message(json!({}))).await["content"].take();
    let result = json!({"type": "tool_result", "tool_use_id": content[2]["id"], "content": [{"type": "text", "text": "42"}]});
    let next = |system: &str, billing: &str| {
        let system = [billing, system].map(|text| json!({"type": "text", "text": text}));
        let turns =
            [("user", json!("?")), ("assistant", content.clone()), ("user", json!([result]))];
        message(
            json!({"system": system, "messages": turns.map(|(role, content)| json!({"role": role, "content": content}))}),
        )
    };
    let billing = |hash| format!("x-anthropic-billing-header: cch={hash}");
    let count =
        async |body| client.post("/v1/messages/count_tokens", body).await["input_tokens"].take();
    assert_eq!(count(next("Be brief.", &billing(0))).await, tokens_of_second_turn(&client).await);

    let long = "Be brief. ".repeat(120);
    for (hash, cached) in [(1, 0), (2, 1024)] {
        let usage = client.post(MESSAGES, next(&long, &billing(hash))).await["usage"].take();
        assert_eq!(usage["cache_read_input_tokens"], cached);
        assert_eq!(
            count(next(&long, &billing(3))).await,
            usage["input_tokens"].as_u64().unwrap() + cached
        );
    }
}

#[tokio::test]
async fn errors_of_the_messages_api_have_its_shape() {
    let mut setup = Setup::default();
    setup.options.keys = ApiKeys::new(&["secret".into()]).unwrap();
    let (client, _) = setup.start("script", b"a").await;
    let image = json!([{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}]}]);
    let plain =
        |more| with(json!({"messages": [{"role": "user", "content": "?"}], "max_tokens": 1}), more);
    for (key, more, status, kind, words) in [
        ("wrong", json!({}), 401, "authentication_error", "x-api-key"),
        ("secret", json!({"model": "other"}), 404, "not_found_error", "other"),
        ("secret", json!({"messages": image}), 400, "invalid_request_error", "image input"),
        ("secret", json!({"max_tokens": 0}), 400, "invalid_request_error", "`max_tokens`"),
        (
            "secret",
            json!({"system": "a".repeat(999)}),
            400,
            "invalid_request_error",
            "prompt is too long",
        ),
        (
            "secret",
            json!({"tools": [{"type": "web_search_20250305"}]}),
            400,
            "invalid_request_error",
            "tools[0].type",
        ),
        (
            "secret",
            json!({"tool_choice": {"type": "any"}}),
            400,
            "invalid_request_error",
            "needs `tools`",
        ),
    ] {
        let request =
            client.http.post(format!("{}{MESSAGES}", client.url)).header("x-api-key", key);
        let reply = request.json(&plain(more)).send().await.unwrap();
        assert_eq!(reply.status(), status, "{words}");
        let body: Value = reply.json().await.unwrap();
        assert_eq!((&body["type"], &body["error"]["type"]), (&json!("error"), &json!(kind)));
        assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
    }
}

#[tokio::test]
async fn a_failure_ends_a_stream_with_the_event_of_its_api() {
    let (client, format) =
        (XML.saying("</think>No.").await, json!({"type": "json_schema", "schema": parameters()}));
    let last = events(&client, MESSAGES, message(json!({"output_config": {"format": format}})))
        .await
        .pop();
    assert!(last.unwrap()["error"]["message"].as_str().unwrap().contains("grammar"));
    let last =
        events(&client, RESPONSES, response(json!({"text": {"format": format}}))).await.pop();
    assert_eq!(last.unwrap()["response"]["status"], "failed");
}

#[tokio::test]
async fn a_response_has_the_same_items_whole_streamed_and_stored() {
    let client = calling().await;
    let events = events(&client, RESPONSES, response(json!({}))).await;
    let text = |stem| {
        format!(
            "output_item.added content_part.added {stem}.delta {stem}.done content_part.done output_item.done"
        )
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    let expected = format!(
        "created in_progress {} {} {call} completed",
        text("reasoning_text"),
        text("output_text")
    );
    assert_eq!(outline(&events), expected);
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    assert_eq!(joined(&events, "/delta"), r#"Hm.Wait.{"city": "12", "days": [1, 2]}"#);

    let streamed = &events.last().unwrap()["response"];
    let path = format!("{RESPONSES}/{}", streamed["id"].as_str().unwrap());
    assert_eq!(client.get(&path).await.json::<Value>().await.unwrap(), *streamed);
    assert_eq!(streamed["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    let whole = client.post(RESPONSES, response(json!({}))).await;
    for pointer in ["/output/0/content", "/output/1/content", "/output/2/arguments", "/usage"] {
        assert_eq!(whole.pointer(pointer).unwrap(), streamed.pointer(pointer).unwrap());
    }

    let cut = client.post(RESPONSES, response(json!({"max_output_tokens": 52}))).await;
    assert_eq!(
        [&cut["status"], &cut["output"][1]["status"], &cut["output"][2]["status"]],
        ["incomplete", "completed", "incomplete"]
    );
}

#[tokio::test]
async fn a_conversation_is_the_same_by_its_items_their_ids_or_the_previous_response() {
    let client = calling().await;
    let first = client.post(RESPONSES, response(json!({"instructions": "Not kept."}))).await;
    let output = first["output"].as_array().unwrap();
    let result =
        json!({"type": "function_call_output", "call_id": output[2]["call_id"], "output": "42"});
    let around = |items: Vec<Value>| {
        [vec![json!({"role": "user", "content": "?"})], items, vec![result.clone()]].concat()
    };
    let references = output.iter().map(|item| json!({"type": "item_reference", "id": item["id"]}));
    for more in [
        json!({"input": around(output.clone())}),
        json!({"input": around(references.collect())}),
        json!({"input": [result], "previous_response_id": first["id"]}),
    ] {
        let next = client
            .post(RESPONSES, response(with(more, json!({"instructions": "Be brief."}))))
            .await;
        assert_eq!(next["usage"]["input_tokens"], tokens_of_second_turn(&client).await);
    }
}

#[tokio::test]
async fn a_tool_keeps_its_namespace_and_what_cannot_be_done_is_named() {
    let client = XML.saying(&format!("{}<|im_end|>", XML.calling.replace("=f>", "=n.f>"))).await;
    let tools = json!([{"type": "web_search"}, {"type": "namespace", "name": "n", "tools": response(json!({}))["tools"]}]);
    let reply = client.post(RESPONSES, response(json!({"tools": tools}))).await;
    assert_eq!([&reply["output"][2]["namespace"], &reply["output"][2]["name"]], ["n", "f"]);
    assert_eq!(reply["tools"], json!([tools[1]]));
    for (more, field) in [
        (json!({"input": []}), "input"),
        (json!({"input": [7]}), "input[0]"),
        (json!({"input": [{"type": "computer_call"}]}), "input[0].type"),
        (
            json!({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
            "input[0].content[0].type",
        ),
        (json!({"tools": [{"type": "file_search"}]}), "tools[0].type"),
        (json!({"background": true}), "background"),
        (json!({"include": ["message.output_text.logprobs"]}), "include"),
        (json!({"reasoning": {"effort": "much"}}), "reasoning.effort"),
        (json!({"n": 2}), "n"),
    ] {
        assert_eq!(client.refused(400, RESPONSES, response(more)).await["param"], field);
    }
}

#[tokio::test]
async fn a_custom_tool_gets_plain_text_and_its_call_is_taken_back() {
    let patch = "*** Begin\n+ \"é\" \\n\n*** End";
    let said = format!(
        "Hm.\n</think>\n\n<tool_call>\n<function=patch>\n<parameter=input>\n{patch}\n</parameter>\n\
        </function>\n</tool_call><|im_end|>"
    );
    let client = XML.saying(&said).await;
    let ask = |syntax, definition| {
        let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
        json!({"input": "?", "tools": [{"type": "custom", "name": "patch", "format": format}]})
    };
    let lark = ask("lark", "start: /.+/");
    let whole = client.post(RESPONSES, lark.clone()).await;
    let call = &whole["output"][1];
    assert_eq!(
        [&call["type"], &call["name"], &call["input"]],
        ["custom_tool_call", "patch", patch]
    );

    let forced = with(lark.clone(), json!({"tool_choice": {"type": "custom", "name": "patch"}}));
    let mut all = events(&client, RESPONSES, forced).await;
    all.retain(|event| event["output_index"] == 1);
    let input = "custom_tool_call_input";
    assert_eq!(
        outline(&all),
        format!("output_item.added {input}.delta {input}.done output_item.done")
    );
    assert!(all.len() > 10);
    for pointer in ["/delta", "/input", "/item/input"] {
        assert_eq!(joined(&all, pointer), patch);
    }

    let result =
        json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"});
    let next = json!({"previous_response_id": whole["id"], "input": [result]});
    let second = client.post(RESPONSES, with(lark, next)).await;
    let tokens = |response: &Value, key: &str| response["usage"][key].as_u64().unwrap();
    assert!(tokens(&second, "input_tokens") > tokens(&whole, "total_tokens"));

    client.post(RESPONSES, ask("regex", r"\*[\s\S]*")).await;
    let outside = client.send(RESPONSES, &ask("regex", "[0-9]+")).await.text().await.unwrap();
    assert!(outside.contains("grammar_failed"), "{outside}");
    assert_eq!(client.refused(400, RESPONSES, ask("peg", "")).await["param"], "tools[0].format");
}

#[tokio::test]
async fn a_search_for_tools_goes_to_the_client_and_what_it_finds_can_be_called() {
    let said = XML.calling.replace("function=f", "function=tool_search") + XML.stops[0];
    let search =
        json!([{"type": "tool_search", "execution": "client", "parameters": parameters()}]);
    let all = events(&XML.saying(&said).await, RESPONSES, response(json!({"tools": search}))).await;
    let call = &all.last().unwrap()["response"]["output"][2];
    assert_eq!([&call["type"], &call["arguments"]["city"]], ["tool_search_call", "12"]);
    assert!(!outline(&all).contains("function_call"));

    let tools = response(json!({}))["tools"].take();
    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "tools": tools});
    let added = json!({"type": "additional_tools", "role": "developer", "tools": tools});
    let user = json!({"role": "user", "content": "?"});
    for input in [json!([user, call, found, call, found]), json!([added, user])] {
        let reply = calling().await.post(RESPONSES, json!({"input": input, "tools": search})).await;
        assert_eq!(reply["output"][2]["name"], "f");
    }
}

#[tokio::test]
async fn the_store_is_private_to_a_key_and_drops_what_was_used_longest_ago() {
    let mut setup = Setup::roomy();
    setup.options.keys = ApiKeys::new(&["a".into(), "b".into()]).unwrap().sharing_cache();
    setup.options.response_store_bytes = 30_000;
    let (client, _) = setup.start("script", b"a").await;
    let (own, other) = (client.authorized("Bearer a"), client.authorized("Bearer b"));
    let ask = |more| with(json!({"input": "a".repeat(10_000), "max_output_tokens": 1}), more);
    let create =
        async |more| own.post(RESPONSES, ask(more)).await["id"].as_str().unwrap().to_owned();
    let is_stored = async |client: &Client, id: &str| {
        client.get(&format!("{RESPONSES}/{id}")).await.status() == 200
    };
    let delete = async |client: &Client, id: &str| {
        client.http.delete(format!("{}{RESPONSES}/{id}", client.url)).send().await.unwrap().status()
    };

    let (first, second) = (create(json!({})).await, create(json!({})).await);
    assert!(!is_stored(&other, &first).await && delete(&other, &first).await == 404);
    let error = other.refused(404, RESPONSES, ask(json!({"previous_response_id": first}))).await;
    assert_eq!(error["param"], "previous_response_id");
    let third = create(json!({"previous_response_id": first})).await;
    assert!(
        is_stored(&own, &first).await
            && is_stored(&own, &third).await
            && !is_stored(&own, &second).await
    );
    assert!(!is_stored(&own, &create(json!({"store": false})).await).await);
    assert!(delete(&own, &first).await == 200 && !is_stored(&own, &first).await);
    own.refused(404, RESPONSES, ask(json!({"previous_response_id": third}))).await;
}

#[tokio::test]
async fn a_prompt_that_asks_to_be_kept_outlasts_others_and_has_one_pin() {
    let server = Served::dummy("--kv-device 512tok --kv-host 2048tok");
    let chat = |text: String| json!({"messages": [{"role": "user", "content": text}]});
    let ask = |body: &Value, more| with(with(body.clone(), json!({"max_tokens": 1})), more);
    let held = async |blocks| server.until_metric("terrace_kv_blocks host held", blocks).await;
    // The template adds 17 tokens, so the first prompt's four whole blocks start the longer one.
    let [first, longer, other, plain] = [("a", 60), ("a", 160), ("b", 64), ("c", 64)]
        .map(|(text, length)| chat(text.repeat(length)));

    server.post(MESSAGES, ask(&plain, json!({}))).await;
    server.post(MESSAGES, ask(&first, json!({"cache_control": {"type": "ephemeral"}}))).await;
    held(4.0).await;
    let block = json!({"type": "text", "text": "a".repeat(160), "cache_control": {"ttl": "1h"}});
    server
        .post(
            MESSAGES,
            ask(&json!({"messages": [{"role": "user", "content": [block]}]}), json!({})),
        )
        .await;
    held(11.0).await;
    server.post(RESPONSES, json!({"input": "b".repeat(64), "max_output_tokens": 1, "prompt_cache_retention": "24h"})).await;
    held(16.0).await;

    for seed in 0..10 {
        server.answer(&prompt(seed, 400)).await;
    }
    for (body, tokens) in [(&longer, 176), (&other, 80), (&plain, 0)] {
        let cached = tiers(&server.post("/v1/kv/lookup", body.clone()).await["cached"]);
        assert_eq!(cached.iter().sum::<u64>(), tokens, "{body}");
    }
    // Only the last turn of the first conversation still has a pin.
    server.post("/v1/kv/pin", with(longer, json!({"ttl_s": 0}))).await;
    held(5.0).await;
}

#[tokio::test]
async fn the_formats_of_chat_completions_hold_on_the_other_routes_too() {
    let server = Served::new(TINY);
    let choice = json!({"structured_outputs": {"choice": ["yes"]}, "tools": null});
    let reply = server.post(RESPONSES, response(choice.clone())).await;
    assert_eq!(reply["output"][0]["content"][0]["text"], "yes");
    assert_eq!(server.post(MESSAGES, message(choice)).await["content"][0]["text"], "yes");
    let object = json!({"type": "json_object"});
    let both = response(json!({"response_format": object, "text": {"format": object}}));
    assert_eq!(server.refused(400, RESPONSES, both).await["param"], "text.format");
    let stored = format!("{RESPONSES}/{}", reply["id"].as_str().unwrap());
    assert_eq!(server.get(&format!("{stored}?stream=false")).await.status(), 200);
    assert_eq!(server.get(&format!("{stored}?stream=true")).await.status(), 400);
}

#[tokio::test]
async fn a_long_namespace_is_not_repeated_for_each_of_its_tools() {
    let server = Served::new(TINY);
    let members = vec![json!({"type": "function", "name": "f"}); 4000];
    let tools = json!([{"type": "namespace", "name": "n".repeat(100_000), "tools": members}]);
    let input = json!([{"type": "tool_search_output", "call_id": "1", "tools": tools}]);
    let error = server.refused(400, RESPONSES, json!({"input": input})).await;
    assert_eq!(error["param"], "input[0].tools[0].tools[0].name");
    assert!(server.peak_mib().is_none_or(|peak| peak < 300));
}

#[tokio::test]
async fn a_free_tool_past_the_limits_of_a_schema_is_called_without_its_types() {
    let schema = with(parameters(), json!({"not": {"$ref": "k".repeat(1025)}}));
    let body = message(json!({"tools": [{"name": "f", "input_schema": schema}]}));
    let reply = calling().await.post(MESSAGES, body).await;
    assert_eq!(reply["content"][2]["input"], json!({"city": 12, "days": [1, 2]}));
}
