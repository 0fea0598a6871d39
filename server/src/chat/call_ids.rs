//! Call ids for Mistral's templates, which refuse any but nine letters or digits.

use serde_json::Value;

pub(crate) const MISTRAL_ID_CHARS: usize = 9;

/// Gives the calls and results in `messages`, which have been checked, ids of that kind.
pub(super) fn shorten(messages: &mut [Value]) {
    for message in messages {
        if message["role"] == "tool" {
            shorten_one(&mut message["tool_call_id"]);
        }
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        calls.into_iter().flatten().for_each(|call| shorten_one(&mut call["id"]));
    }
}

/// A hash keeps a result paired with its call, and the prompt the same from turn to turn. A part
/// of the id would not do, as ids may differ at either end.
fn shorten_one(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() != MISTRAL_ID_CHARS || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        *id = blake3::hash(text.as_bytes()).to_hex()[..MISTRAL_ID_CHARS].into();
    }
}
