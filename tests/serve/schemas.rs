//! The keywords of JSON Schema that llguidance does not enforce by itself.

use serde_json::{Value, json};

use crate::client::with;
use crate::formats::FAMILIES;
use crate::process::{Served, TINY};
use crate::tolerance::{allows, held_to};
use crate::tools::tool;

/// Each text is the one property of an answer.
async fn assert_allows(schema: Value, valid: &[&str], invalid: &[&str]) {
    let body = held_to(json!({"type": "object", "properties": {"v": schema}, "required": ["v"]}));
    for text in valid.iter().chain(invalid) {
        let is_allowed = allows(&body, &format!(r#"{{"v": {text}}}"#)).await;
        assert_eq!(is_allowed, valid.contains(text), "{text} under {schema}");
    }
}

fn object(more: Value) -> Value {
    let properties =
        json!({"a": {"type": "integer"}, "b": {"type": "integer"}, "c": {"type": "integer"}});
    with(json!({"type": "object", "properties": properties}), more)
}

#[tokio::test]
async fn a_value_meets_exactly_one_option() {
    let sides = object(json!({"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]}));
    let valid = [r#"{"a": 1}"#, r#"{"a": 1, "b": 1}"#, r#"{"b": 1, "c": 1}"#];
    assert_allows(sides, &valid, &["{}", r#"{"a": 1, "b": 1, "c": 1}"#]).await;
    let ranges = json!({"type": "integer", "oneOf": [{"minimum": 1}, {"exclusiveMaximum": 3}]});
    assert_allows(ranges, &["0", "3"], &["1", "2"]).await;
    let words = json!({"oneOf": [{"enum": ["ab", "c"]}, {"type": "string", "minLength": 2}]});
    assert_allows(words, &[r#""c""#, r#""abc""#, r#""ac""#], &[r#""ab""#, r#""a""#]).await;
    let lists = ["string", "null"].map(|kind| json!({"type": "array", "items": {"type": kind}}));
    assert_allows(json!({"oneOf": lists}), &[r#"["a"]"#, "[null]"], &["[]"]).await;
    // The second option is narrowed, but the first must fail it as it was sent.
    let narrowed = json!({"type": "array", "oneOf": [{"maxItems": 2}, {"contains": {"const": 1}}]});
    assert_allows(narrowed, &["[1, 2, 3]"], &["[2, 1]", "[1]"]).await;
}

#[tokio::test]
async fn a_value_fails_what_it_must_not_be() {
    assert_allows(json!({"not": {"type": "null"}}), &["1", "{}"], &["null"]).await;
    let names = json!({"type": "string", "not": {"enum": ["a.", ""]}});
    assert_allows(names, &[r#""a""#, r#""ab""#, r#""a.b""#], &[r#""a.""#, r#""""#]).await;
    assert_allows(json!({"type": "number", "not": {"const": 0}}), &["-1", "0.5"], &["0", "0.0"])
        .await;
    let double = json!({"type": "number", "minimum": 0, "maximum": f64::MAX});
    assert_allows(double, &["12345678.5"], &["-1"]).await;
    let not_both = object(json!({"not": {"required": ["a", "b"]}}));
    assert_allows(not_both, &[r#"{"a": 1}"#, r#"{"b": 1}"#], &[r#"{"a": 1, "b": 1}"#]).await;
}

#[tokio::test]
async fn conditions_and_dependencies_hold() {
    let needs =
        object(json!({"dependencies": {"a": ["b"], "c": {"properties": {"b": {"const": 2}}}}}));
    let valid = ["{}", r#"{"b": 1}"#, r#"{"a": 1, "b": 1}"#, r#"{"a": 1, "b": 2, "c": 1}"#];
    assert_allows(needs, &valid, &[r#"{"a": 1}"#, r#"{"b": 1, "c": 1}"#]).await;
    let case =
        |a, key| json!({"if": {"properties": {"a": {"const": a}}}, "then": {"required": [key]}});
    let cases = object(json!({"allOf": [case(1, "b"), case(2, "c")]}));
    let valid = [r#"{"a": 1, "b": 0}"#, r#"{"a": 2, "c": 0}"#, r#"{"a": 3}"#];
    assert_allows(cases, &valid, &["{}", r#"{"a": 1, "c": 0}"#, r#"{"a": 2}"#]).await;
}

#[tokio::test]
async fn members_are_counted_named_and_closed() {
    assert_allows(object(json!({"minProperties": 1})), &[r#"{"c": 1}"#], &["{}"]).await;
    let named = object(json!({"propertyNames": {"pattern": "^[ax]"}}));
    assert_allows(named, &[r#"{"a": 1, "x": 1}"#], &[r#"{"b": 1}"#, r#"{"y": 1}"#]).await;
    let closed = json!({"allOf": [object(json!({}))], "unevaluatedProperties": false});
    assert_allows(closed, &[r#"{"a": 1}"#], &[r#"{"d": 1}"#]).await;
}

#[tokio::test]
async fn a_reference_may_be_an_id_an_anchor_or_an_escaped_pointer() {
    let definitions = json!({"a/b c": {"const": 1}, "d": {"$anchor": "two", "const": 2}});
    let items = ["#/$defs/a~1b%20c", "#two", "urn:x#/$defs/d"].map(|to| json!({"$ref": to}));
    let body = held_to(json!({"$id": "urn:x", "$defs": definitions, "prefixItems": items}));
    assert!(allows(&body, "[1, 2, 2]").await);
    assert!(!allows(&body, "[1, 2, 1]").await);
}

#[tokio::test]
async fn patterns_may_be_negated_overlap_and_have_the_brackets_of_javascript() {
    let text = |more| with(json!({"type": "string"}), more);
    assert_allows(text(json!({"not": {"pattern": "--"}})), &[r#""-é-""#], &[r#""a--""#]).await;
    let reserved = text(json!({"pattern": "^(?!ab$|x)[a-z]+$"}));
    assert_allows(reserved, &[r#""abc""#], &[r#""ab""#, r#""xa""#, r#""A""#]).await;
    assert_allows(text(json!({"pattern": r"^\${[^[]{2}}$"})), &[r#""${ab}""#], &[r#""${a[}""#])
        .await;
    let keys = json!({"patternProperties": {"^(?!z)": {"type": "integer"}, "^a": {"minimum": 5}}});
    assert_allows(keys, &[r#"{"b": 1, "a": 5}"#], &[r#"{"a": 1}"#, r#"{"b": "c"}"#]).await;
    let keys = json!({"patternProperties": {".*": {"type": "integer"}, "^a": {"minimum": 5}}});
    assert_allows(keys, &[r#"{"b": 1, "a": 5}"#], &[r#"{"a": 1}"#]).await;
}

#[tokio::test]
async fn a_look_ahead_applies_only_to_its_own_alternative() {
    let options = json!([{"pattern": "^(?=a)a|b"}, {"const": "b"}, {"type": "null"}]);
    let schema = json!({"type": ["string", "boolean"], "oneOf": options});
    assert_allows(schema, &["true"], &[r#""b""#]).await;
}

#[tokio::test]
async fn a_recursive_reference_may_have_other_keywords() {
    let inner = json!({"$ref": "#/$defs/node", "required": ["a"], "discriminator": {}});
    let node = json!({"type": "object", "properties": {"a": {"type": "integer"}, "next": inner}});
    let body = held_to(json!({"$defs": {"node": node}, "$ref": "#/$defs/node"}));
    assert!(allows(&body, r#"{"next": {"a": 1, "next": {"a": 2}}}"#).await);
    assert!(!allows(&body, r#"{"next": {"a": 1, "next": {}}}"#).await);
}

#[tokio::test]
async fn the_items_of_a_set_differ() {
    let valid = [r#"["a", "ab", 1, "1", [1, 1], [1]]"#, r#"[{"a": 1}, {"a": 2}, {"b": 1}]"#];
    let invalid = [r#"["a\"", "b", "a\""]"#, "[1, 1.0]", r#"[{"a": 1, "b": 2}, {"b": 2, "a": 1}]"#];
    assert_allows(json!({"type": "array", "uniqueItems": true}), &valid, &invalid).await;
}

#[tokio::test]
async fn a_set_is_enforced_in_the_calls_and_the_content_of_every_family() {
    let schema = json!({"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "array", "uniqueItems": true}}});
    let forced = json!({"tools": [tool("f", schema.clone())], "tool_choice": "required"});
    let content = with(held_to(schema), json!({"tools": null}));
    for family in FAMILIES {
        let call = family.calling.replace("Wait.\n\n", "").replace("<channel|>Wait.", "<channel|>");
        let call =
            call.replace("<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>", "");
        let call = call + family.stops[0];
        let answer = format!(r#"{}{{"days": [1, 2]}}{}"#, family.before_content, family.stops[1]);
        for (more, text) in [(&forced, call), (&content, answer)] {
            assert!(family.allows(more.clone(), &text).await, "{text}");
            assert!(!family.allows(more.clone(), &text.replace("2]", "1]")).await, "{text}");
        }
    }
}

#[tokio::test]
async fn a_sampled_set_never_runs_into_a_used_value() {
    let server = Served::new(TINY);
    for (items, count) in [
        (json!({"enum": ["a", "ab", "abc", 1, 12]}), 5),
        (json!({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 5}), 4),
        (json!({"type": "string", "pattern": "^[a-c]$"}), 3),
    ] {
        let schema = json!({"type": "array", "items": items, "minItems": 3, "maxItems": count, "uniqueItems": true, "x-guidance": {"whitespace_pattern": " "}});
        let more = json!({"n": 16, "temperature": 2, "seed": 1, "max_tokens": 99});
        let reply = server.post("/v1/chat/completions", with(held_to(schema), more)).await;
        for choice in reply["choices"].as_array().unwrap() {
            let text = choice["message"]["content"].as_str().unwrap();
            let all: Vec<Value> = serde_json::from_str(text).unwrap();
            assert!((1..all.len()).all(|at| !all[..at].contains(&all[at])), "{text}");
        }
    }
}
