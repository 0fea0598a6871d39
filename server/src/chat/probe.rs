//! Finds out what a chat template does with tools and roles, by rendering small conversations.

use serde_json::{Map, Value, json};

use super::effort::{self, Effort};
use super::format::{CALL, CallFormat, GEMMA_CALL, GRANITE_CALLS, MISTRAL_ID};
use super::harmony;
use super::turns::TurnRules;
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
    /// Whether it refuses a message with several calls, or writes only the first.
    pub(super) takes_one_call: bool,
    /// Whether a call follows the text of the message before it with nothing between them.
    pub(super) joins_answers: bool,
    pub(super) turns: TurnRules,
    /// The values of `reasoning_effort` that it takes, if it has that variable.
    pub(super) efforts: Vec<Effort>,
}

impl TemplateProbe {
    pub(super) fn run(tokenizer: &Tokenizer) -> Self {
        let render_with = |extra, messages: Value, tools: &Value| {
            let variables = variables(extra, messages, tools.clone(), true);
            let text = tokenizer.render_template(&variables, usize::MAX).ok().flatten();
            without_blanks(&text.unwrap_or_default())
        };
        let render = |messages: Value, tools: &Value| render_with(Map::new(), messages, tools);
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
            let arguments = without_blanks(&format.arguments(&json!({"x": TEXT})));
            called.contains(&format!("{list}{before}{arguments}"))
        };
        // Copies of Harmony's template differ in how they write a call's header.
        let is_harmony = render(json!([user]), &Value::Null)
            .ends_with(&format!("{}assistant", harmony::START))
            && tokenizer.template_mentions(harmony::CHANNEL);
        let format = if is_harmony {
            Some(CallFormat::Harmony)
        } else if writes_calls {
            CallFormat::ALL.into_iter().find(is_written)
        } else if tokenizer.template_mentions(GRANITE_CALLS) {
            Some(CallFormat::Granite)
        } else {
            listed.contains(&format!("{CALL}{{")).then_some(CallFormat::Hermes)
        };
        let works = |messages: Value, tools: &Value| !render(messages, tools).is_empty();
        let shows_text = |messages: Value| render(messages, &Value::Null).contains(TEXT);
        let is_usable = works(json!([user]), &Value::Null);
        let turns = TurnRules {
            takes_system: shows_text(json!([system, user])),
            refuses_system: is_usable && !works(json!([system, user]), &Value::Null),
            loses_later_system: is_usable && !shows_text(json!([user, plain_answer, system, user])),
            alternates: is_usable && !works(json!([user, user]), &Value::Null),
            needs_answer_to_results: works(json!([user, answer, result]), &tools)
                && !works(json!([user, answer, result, user]), &tools),
        };
        let takes = |level: &Effort| {
            let extra = Map::from_iter([(effort::VARIABLE.into(), level.name().into())]);
            !render_with(extra, json!([user]), &Value::Null).is_empty()
        };
        let efforts = match tokenizer.template_mentions(effort::VARIABLE) {
            true if is_harmony => Effort::HARMONY.into(),
            true => Effort::ALL.into_iter().filter(takes).collect(),
            false => Vec::new(),
        };
        let mut two_calls = answer.clone();
        two_calls["tool_calls"] = json!([call, call]);
        let text = json!({"role": "assistant", "content": TEXT});
        Self {
            takes_one_call: writes_calls
                && render(json!([user, two_calls]), &tools).matches(TEXT).count() < 2,
            joins_answers: render(json!([user, text, answer]), &tools)
                .contains(&format!("{TEXT}{GEMMA_CALL}")),
            format,
            lists_tools: listed.contains(TOOL),
            writes_calls,
            writes_results: writes_calls
                || render(json!([user, plain_answer, result]), &tools).contains(TEXT),
            turns,
            efforts,
        }
    }
}

fn without_blanks(text: &str) -> String {
    text.replace(char::is_whitespace, "")
}
