//! The formats of Qwen3.5, Gemma 4 and gpt-oss, with tokenizers in which their markers are special
//! tokens.

use serde_json::{Value, json};
use tempfile::TempDir;
use terrace_server::Tokenizer;

use crate::client::{Client, with};
use crate::process::Served;
use crate::scripted::Setup;
use crate::tools::{answer, rendered, tool};

const CHAT: &str = "/v1/chat/completions";
const MARKERS: &str = r#"<|im_end|> <think> </think> <tool_call> </tool_call>
    <turn|> <|think|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>
    <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"#;

pub(crate) struct Family {
    template: &'static str,
    /// Reasoning, content and a call of `f` with [`ARGUMENTS`], as the template writes them.
    pub(crate) calling: &'static str,
    /// What comes between a prompt that asks for reasoning and the content.
    pub(crate) before_content: &'static str,
    /// The stop tokens after a call, and after content.
    pub(crate) stops: [&'static str; 2],
}

pub(crate) const XML: Family = Family {
    template: include_str!("fixtures/templates/xml.jinja"),
    calling: "Hm.\n</think>\n\nWait.\n\n<tool_call>\n<function=f>\n<parameter=city>\n12\n</parameter>\n\
        <parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
    before_content: "Hm.\n</think>\n\n",
    stops: ["<|im_end|>"; 2],
};
const GEMMA: Family = Family {
    template: include_str!("fixtures/templates/gemma.jinja"),
    calling: "<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:f{city:<|\"|>12<|\"|>,days:[1,2]}<tool_call|>",
    before_content: "<|channel>thought\nHm.\n<channel|>",
    stops: ["<|tool_response>", "<turn|>"],
};
const HARMONY: Family = Family {
    template: include_str!("fixtures/templates/harmony.jinja"),
    calling: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>\
        <|start|>assistant to=functions.f<|channel|>commentary json<|message|>{\"city\": \"12\", \"days\": [1, 2]}",
    before_content: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
    stops: ["<|call|>", "<|return|>"],
};
pub(crate) const FAMILIES: [Family; 3] = [XML, GEMMA, HARMONY];
const ARGUMENTS: &str = r#"{"city": "12", "days": [1, 2]}"#;

impl Family {
    /// A token for each byte and marker. The template is where a multimodal model may have it.
    fn folder(&self) -> TempDir {
        let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
        let vocab: Value = bytes.zip(0..).collect();
        let added = |(marker, id): (&str, u32)| {
            json!({"id": id, "content": marker, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false})
        };
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
            "added_tokens": MARKERS.split_whitespace().zip(256..).map(added).collect::<Value>(),
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        });
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in [
            ("tokenizer.json", tokenizer),
            ("tokenizer_config.json", json!({"eos_token": "<|im_end|>"})),
            ("chat_template.json", json!({"chat_template": self.template})),
        ] {
            std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        }
        folder
    }

    pub(crate) async fn saying(&self, text: &str) -> Client {
        self.saying_in_turn(&[text]).await
    }

    pub(crate) async fn saying_in_turn(&self, texts: &[&str]) -> Client {
        self.named("script", texts).await
    }

    pub(crate) async fn named(&self, model: &str, texts: &[&str]) -> Client {
        let tokenizer = Tokenizer::from_folder(self.folder().path()).unwrap();
        let tokens = texts.iter().map(|text| tokenizer.encode(text, false).unwrap()).collect();
        Setup { tokenizer, ..Setup::roomy() }.start_with_tokens(model, tokens).await.0
    }

    /// The scripted backend ignores masks, so the server's own check tells what a grammar allows.
    pub(crate) async fn allows(&self, more: Value, text: &str) -> bool {
        let response = self.saying(text).await.send(CHAT, &ask(more)).await;
        let (allowed, reply) = (response.status() == 200, response.text().await.unwrap());
        assert!(allowed || reply.contains("grammar_failed"), "{reply}");
        allowed
    }
}

pub(crate) fn parameters() -> Value {
    let days = json!({"type": "array", "items": {"type": "integer", "maximum": 7}});
    let properties = json!({"city": {"type": "string"}, "days": days});
    json!({"type": "object", "properties": properties, "required": ["city"]})
}

fn ask(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "?"}]);
    let tools = [tool("f", parameters())];
    with(
        json!({"messages": messages, "tools": tools, "reasoning_effort": "low", "max_tokens": 999}),
        more,
    )
}

fn strict() -> Value {
    let mut strict = tool("f", parameters());
    strict["function"]["strict"] = true.into();
    json!({"tools": [strict]})
}

#[tokio::test]
async fn each_format_is_found_and_read_and_an_answer_sent_back_extends_the_prompt() {
    for family in FAMILIES {
        let said = format!("{}{}", family.calling, family.stops[0]);
        let client = family.saying(&said).await;
        for more in [json!({}), strict(), json!({"parallel_tool_calls": false})] {
            let expected = json!(["Hm.", "Wait.", [["f", ARGUMENTS]], "tool_calls"]);
            assert_eq!(answer(&client, ask(more.clone())).await, expected, "{said} {more}");
        }
        let message = client.post(CHAT, ask(json!({}))).await["choices"][0]["message"].take();
        let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "42"});
        let next = ask(json!({"messages": [{"role": "user", "content": "?"}, message, result]}));
        let (first, next) =
            (rendered(&client, ask(json!({}))).await, rendered(&client, next).await);
        assert!(next.starts_with(&(first + &said)) && next.contains("42"), "{next}");

        let client =
            family.saying(&format!("{}Yes.{}", family.before_content, family.stops[1])).await;
        for more in [json!({}), json!({"tools": null}), strict()] {
            assert_eq!(answer(&client, ask(more)).await, json!(["Hm.", "Yes.", [], "stop"]));
        }
    }
}

#[tokio::test]
async fn a_call_that_is_cut_is_not_reported_as_finished_and_can_be_sent_back() {
    for family in FAMILIES {
        let cut = &family.calling[..family.calling.find("12").unwrap() + 1];
        let (whole, ended) = (
            family.saying(family.calling).await,
            family.saying(&format!("{cut}{}", family.stops[0])).await,
        );
        let tokens = whole.post("/tokenize", json!({"prompt": cut})).await["count"].take();
        for (client, more, finish) in [
            (&whole, json!({"stop": "2"}), "stop"),
            (&whole, json!({"max_tokens": tokens}), "length"),
            (&whole, json!({"max_tokens": tokens, "parallel_tool_calls": false}), "length"),
            (&ended, json!({}), "stop"),
        ] {
            let expected = json!(["Hm.", "Wait.", [["f", r#"{"city": "1"#]], finish]);
            assert_eq!(answer(client, ask(more.clone())).await, expected, "{cut} {more}");
            let message = client.post(CHAT, ask(more)).await["choices"][0]["message"].take();
            let messages = json!([{"role": "user", "content": "?"}, message, {"role": "tool", "content": "no"}]);
            assert!(rendered(client, ask(json!({"messages": messages}))).await.contains(cut));
        }
    }
}

#[tokio::test]
async fn a_grammar_applies_after_reasoning_in_each_format() {
    let schema = json!({"type": "json_schema", "json_schema": {"schema": parameters()}});
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "f"}}});
    for family in FAMILIES {
        let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
        let call =
            family.calling.replace(preamble, "").replace("Wait.\n\n", "").replace("Wait.", "");
        let call = call + family.stops[0];
        for more in [
            json!({"tool_choice": "required"}),
            named.clone(),
            strict(),
            json!({"response_format": schema}),
        ] {
            let expected = json!(["Hm.", "", [["f", ARGUMENTS]], "tool_calls"]);
            assert_eq!(answer(&family.saying(&call).await, ask(more)).await, expected, "{call}");
        }
        for more in [json!({"tool_choice": "required"}), strict()] {
            for wrong in [call.replace("2]", "8]"), call.replace("city", "town")] {
                assert!(!family.allows(more.clone(), &wrong).await, "{wrong}");
            }
        }
        let content = json!({"city": family.calling}).to_string();
        let client = family.saying(&format!("{}{content}", family.before_content)).await;
        for tools in [Value::Null, json!([tool("f", parameters())])] {
            let more = json!({"response_format": schema, "tools": tools});
            assert_eq!(
                answer(&client, ask(more.clone())).await,
                json!(["Hm.", content, [], "stop"])
            );
            assert!(!family.allows(more, &format!("{}No.", family.before_content)).await);
        }
        assert!(!family.allows(named.clone(), &format!("{}No.", family.before_content)).await);
    }
}

#[tokio::test]
async fn a_string_with_no_escapes_keeps_to_its_patterns_and_a_great_length() {
    let patterns = json!([{"type": "string", "pattern": "^1"}, {"pattern": "2$"}]);
    for family in [XML, GEMMA] {
        // The start of a marker makes the lexer look for a way on from its end.
        let near = "</parameter <|\"| 2";
        let call = family.calling.replace("Wait.\n\n", "").replace("Wait.", "") + family.stops[0];
        for (city, valid, invalid) in [
            (json!({"type": "string", "minLength": 1, "maxLength": 100_000}), near, ""),
            (json!({"type": "string", "pattern": r"^(?=.{2,3}$)\d+$"}), "123", "1234"),
            (json!({"type": "string", "allOf": patterns}), "1 2", "2 2"),
        ] {
            let mut schema = parameters();
            schema["properties"]["city"] = city;
            let more = json!({"tools": [tool("f", schema)], "tool_choice": "required"});
            assert!(family.allows(more.clone(), &call.replace("12", valid)).await, "{valid}");
            assert!(!family.allows(more, &call.replace("12", invalid)).await, "{invalid}");
        }
    }
}

#[tokio::test]
async fn harmony_takes_a_recipient_after_the_channel_and_pairs_each_result_with_its_call() {
    let client = HARMONY
        .saying(&format!(
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
        ))
        .await;
    for more in [json!({}), json!({"tool_choice": "required"})] {
        assert_eq!(
            answer(&client, ask(more)).await,
            json!(["", "", [["f", ARGUMENTS]], "tool_calls"])
        );
    }
    let call = |name| json!({"id": name, "function": {"name": name, "arguments": "{}"}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});
    let called = json!({"role": "assistant", "tool_calls": [call("f"), call("g")]});
    let messages = json!([{"role": "user", "content": "?"}, called, result("g"), result("f")]);
    let prompt = rendered(&client, ask(json!({"messages": messages}))).await;
    for name in ["f", "g"] {
        let pair = format!(
            "functions.{name}<|channel|>commentary json<|message|>{{}}<|call|><|start|>functions.{name}<|message|>{name}"
        );
        assert!(prompt.contains(&pair), "{prompt}");
    }
}

#[tokio::test]
async fn an_effort_becomes_the_nearest_that_the_template_knows() {
    for (family, effort, start, end) in [
        (HARMONY, json!(null), "Reasoning: medium", "assistant"),
        (HARMONY, json!("none"), "Reasoning: low", "assistant"),
        (HARMONY, json!("xhigh"), "Reasoning: high", "assistant"),
        (XML, json!("high"), "xhigh", "<think>\n"),
        (XML, json!("none"), "low", "</think>\n\n"),
        (GEMMA, json!("medium"), "<|think|>", "[model]"),
        (GEMMA, json!(null), "[user]", "[model]"),
    ] {
        let more = json!({"reasoning_effort": effort, "tools": null});
        let prompt = rendered(&family.saying("a").await, ask(more)).await;
        assert!(prompt.starts_with(start) && prompt.ends_with(end), "{effort}: {prompt}");
    }
}

#[tokio::test]
async fn no_system_message_is_refused_or_lost_and_an_image_is_refused_by_name() {
    let message = |role, content| json!({"role": role, "content": content});
    let messages = [("system", "A1"), ("developer", "B2"), ("user", "C3"), ("system", "D4")];
    let messages = messages.map(|(role, text)| message(role, json!(text)));
    let image = json!([{"type": "text", "text": "?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    for family in FAMILIES {
        let client = family.saying("a").await;
        let prompt = rendered(&client, ask(json!({"messages": messages}))).await;
        assert!(["A1", "B2", "C3", "D4"].map(|text| prompt.find(text).unwrap()).is_sorted());
        let error =
            client.refused(400, CHAT, json!({"messages": [message("user", image.clone())]})).await;
        assert_eq!(error["param"], "messages[0].content[1].type");
        assert!(error["message"].as_str().unwrap().contains("image input is not supported"));
    }
}

/// Nothing but the masks can make these calls valid.
#[tokio::test]
async fn forced_calls_of_random_weights_fit_their_schema() {
    let inner = json!({"properties": {"b": {"type": "boolean"}, "a: b": {"const": "1"}}, "required": ["a: b"]});
    let properties = json!({
        "word": {"type": "string", "pattern": "^[0-9]{2}$"},
        "day": {"type": "string", "format": "date"},
        "id": {"anyOf": [{"type": "string", "pattern": "^[1a]$"}, {"type": "integer", "minimum": 5, "maximum": 6}, {"type": "null"}]},
        "mixed": {"enum": ["1", 2]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/inner"}, "minItems": 1, "maxItems": 2},
    });
    let mut schema = json!({"properties": properties, "required": ["word", "day", "id", "mixed", "items"], "$defs": {"inner": inner}});
    schema["$defs"]["inner"]["additionalProperties"] = false.into();
    schema["$defs"]["inner"]["type"] = "object".into();
    for family in FAMILIES {
        let folder = family.folder();
        let server = Served::dummy(&format!("--tokenizer {}", folder.path().display()));
        let more = json!({
            "tools": [tool("f", schema.clone())], "tool_choice": "required", "parallel_tool_calls": false,
            "reasoning_effort": "none", "n": 8, "seed": 1, "max_tokens": 1200,
            // This token ends the free text of a message in Harmony.
            "logit_bias": {"273": 3},
        });
        for choice in server.post(CHAT, ask(more)).await["choices"].as_array().unwrap() {
            assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
            let text =
                choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
            let found: Value = text.parse().unwrap();
            let items = found["items"].as_array().unwrap();
            let fits = found["word"].as_str().unwrap().parse::<u8>().is_ok()
                && found["day"].as_str().unwrap().split('-').map(str::len).eq([4, 2, 2])
                && [json!("1"), json!("a"), json!(5), json!(6), json!(null)].contains(&found["id"])
                && [json!("1"), json!(2)].contains(&found["mixed"])
                && (1..=2).contains(&items.len())
                && items.iter().all(|item| item["a: b"] == "1");
            assert!(fits, "{text}");
        }
    }
}
