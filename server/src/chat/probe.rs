//! Finds out what a chat template does with tools, by rendering small conversations.

use serde_json::{Map, Value, json};

use super::format::{CALL, CallFormat, GRANITE_CALLS, MISTRAL_ID};
use crate::Tokenizer;
use crate::text::variables;

/// Texts that no template has by itself.
const TOOL: &str = "a_probe";
const TEXT: &str = "a_probe_text";
const ID: &str = "123456789";

/// What a template puts into the prompt.
pub(super) struct TemplateProbe {
    /// The format that it writes earlier calls in, or else asks the model for.
    pub(super) format: Option<CallFormat>,
    pub(super) lists_tools: bool,
    pub(super) writes_calls: bool,
    pub(super) writes_results: bool,
    pub(super) takes_system: bool,
}

impl TemplateProbe {
    pub(super) fn run(tokenizer: &Tokenizer) -> Self {
        let render = |messages: Value, tools: &Value| {
            let variables = variables(Map::new(), messages, tools.clone(), true);
            let text = tokenizer.render_template(&variables, usize::MAX).ok().flatten();
            without_blanks(&text.unwrap_or_default())
        };
        let parameters =
            json!({"type": "object", "properties": {"x": {"type": "string", "description": "?"}}});
        let function = json!({"name": TOOL, "description": "?", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        let user = json!({"role": "user", "content": "?"});
        let call = json!({"id": ID, "type": "function", "function": {"name": TOOL, "arguments": {"x": TEXT}}});
        let answer = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let plain_answer = json!({"role": "assistant", "content": "?"});
        let result = json!({"role": "tool", "tool_call_id": ID, "content": TEXT});
        let system = json!({"role": "system", "content": TEXT});

        let listed = render(json!([user]), &tools);
        let called =
            render(json!([user, answer]), &tools).replace(&format!("{MISTRAL_ID}{ID}"), "");
        let writes_calls = called.contains(TEXT);
        let is_written = |format: &CallFormat| {
            let list = format.list_marker().map(|marker| format!("{marker}[")).unwrap_or_default();
            let before = without_blanks(&format.frame(TOOL).0);
            called.contains(&format!("{list}{before}{}", json!({"x": TEXT})))
        };
        let format = if writes_calls {
            CallFormat::ALL.into_iter().find(is_written)
        } else if tokenizer.template_mentions(GRANITE_CALLS) {
            Some(CallFormat::Granite)
        } else {
            listed.contains(&format!("{CALL}{{")).then_some(CallFormat::Hermes)
        };
        Self {
            format,
            lists_tools: listed.contains(TOOL),
            writes_calls,
            writes_results: writes_calls
                || render(json!([user, plain_answer, result]), &tools).contains(TEXT),
            takes_system: render(json!([system, user]), &Value::Null).contains(TEXT),
        }
    }
}

fn without_blanks(text: &str) -> String {
    text.replace(char::is_whitespace, "")
}
