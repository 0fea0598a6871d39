//! Says what an answer may be, and writes that in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::{json_merge, regex_to_lark};
use serde_json::{Value, json};

use super::callable::{Arguments, Callable};
use super::native::literal;
use super::sets::Sets;
use crate::Tokenizer;
use crate::chat::{
    CALL, CallFormat, FUNCTION, GEMMA_CALL, GRANITE_CALLS, MISTRAL_ARGS, MISTRAL_CALLS, MISTRAL_ID,
    MISTRAL_ID_CHARS, PYTHON_TAG, THINK, Thinking, harmony,
};

/// Enough to indent JSON. With no bound, a model that wants to write something else writes blanks
/// until its tokens run out.
const JSON_BLANKS: &str = r"[\x20\x0A\x0D\x09]{1,32}";

/// What the content of an answer must be.
pub(crate) enum StructuredOutput {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
}

/// An answer: free reasoning, and then calls or content. Without structured output, content is free too.
pub(crate) struct Grammar {
    pub(crate) thinking: Thinking,
    pub(crate) calls: Option<Callable>,
    pub(crate) content: Option<StructuredOutput>,
}

/// A grammar as JSON text, which takes far less memory than its values while it waits, and
/// the sets that are enforced beside it.
pub(crate) struct GrammarSource(pub(super) String, pub(super) Sets);

impl GrammarSource {
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(super) fn parse(&self) -> serde_json::Result<TopLevelGrammar> {
        serde_json::from_str(&self.0)
    }
}

#[derive(Default)]
struct Writer {
    rules: Vec<String>,
    schemas: Vec<GrammarWithLexer>,
}

impl Grammar {
    pub(crate) fn write(mut self, tokenizer: &Tokenizer) -> GrammarSource {
        let mut writer = Writer::default();
        let is_harmony =
            self.calls.as_ref().is_some_and(|calls| calls.format == CallFormat::Harmony);
        let is_harmony = is_harmony || self.thinking == Thinking::Harmony;
        let mut sets = self.calls.as_ref().map(|calls| calls.sets.clone()).unwrap_or_default();
        if let Some(StructuredOutput::Json(schema)) = &mut self.content {
            match self.thinking {
                _ if is_harmony => sets.add_content(schema, &[harmony::MESSAGE]),
                Thinking::Open(tags) => sets.add_content(schema, &[tags.close]),
                Thinking::Optional(tags) => sets.add_content(schema, &["", tags.close]),
                _ => sets.add_content(schema, &[""]),
            }
        }
        let content = self.content.map(|output| writer.content(output));
        let start = match is_harmony {
            true => writer.harmony(self.calls, content),
            false => writer.tagged(self.thinking, self.calls, content, tokenizer),
        };
        let rules =
            [format!("start: {start}"), r"TEXT: /(?s:.*)/".into(), r"GAP: /\n{1,2}/".into()];
        let lark = rules.into_iter().chain(writer.rules).collect::<Vec<_>>().join("\n");
        let grammars = [GrammarWithLexer::from_lark(lark)].into_iter().chain(writer.schemas);
        let grammar = TopLevelGrammar { grammars: grammars.collect(), max_tokens: None };
        GrammarSource(
            serde_json::to_string(&grammar).expect("a grammar can be written as JSON"),
            sets,
        )
    }
}

impl Writer {
    /// An answer whose reasoning is between tags.
    fn tagged(
        &mut self,
        thinking: Thinking,
        calls: Option<Callable>,
        content: Option<String>,
        tokenizer: &Tokenizer,
    ) -> String {
        let is_free = content.is_none() && calls.as_ref().is_some_and(|calls| !calls.required);
        let body = match (calls, content) {
            (None, content) => content.unwrap_or("TEXT".into()),
            (Some(calls), _) if calls.required => self.calls(calls),
            (Some(calls), Some(content)) => format!("{} | {content}", self.calls(calls)),
            (Some(calls), None) => self.text_or_calls(calls, tokenizer),
        };
        let (tags, start) = match thinking {
            Thinking::Open(tags) => (tags, "thought GAP?".into()),
            // Free text can hold reasoning as well as anything else.
            Thinking::Optional(tags) if !is_free => {
                (tags, format!("({} thought GAP?)?", literal(tags.open)))
            }
            _ => return body,
        };
        self.rules.push(format!("thought[lazy]: TEXT {}", literal(tags.close)));
        format!("{start} ({body})")
    }

    /// An answer in Harmony: free messages, and then one call or the final message.
    fn harmony(&mut self, calls: Option<Callable>, content: Option<String>) -> String {
        use harmony::{
            ANALYSIS, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, NAMESPACE, RECIPIENT,
            START,
        };
        let channel = |name: &str| literal(&format!("{CHANNEL}{name}"));
        let [analysis, commentary, last] = [ANALYSIS, COMMENTARY, FINAL].map(channel);
        let [constrain, message, end] = [CONSTRAIN, MESSAGE, END].map(literal);
        let (required, is_free) =
            (calls.as_ref().is_some_and(|calls| calls.required), content.is_none());
        // A preamble is content, so it cannot stand beside content that has a grammar.
        let aside = if is_free && !required { "ASIDE" } else { &analysis };
        self.rules.extend([
            format!("ASIDE: {analysis} | {commentary}"),
            format!("ASIDE_HEADER: {aside} {message}"),
            format!(r#"BODY: ((" "? {constrain} " "? | " ") /[a-zA-Z]{{1,16}}/)? {message}"#),
            format!("FINAL_HEADER: {last} BODY"),
            format!("aside[lazy]: TEXT {end}"),
        ]);
        let mut endings = Vec::new();
        for (index, (name, arguments)) in
            calls.into_iter().flat_map(|calls| calls.tools).enumerate()
        {
            let to = literal(&format!(" {RECIPIENT}{NAMESPACE}{name}"));
            self.rules.push(format!("CALL{index}: (ASIDE {to} | {to} ASIDE) BODY"));
            endings.push(format!("CALL{index} {}", self.arguments(arguments)));
        }
        if !required {
            endings.push(format!("FINAL_HEADER {}", content.unwrap_or("TEXT".into())));
        }
        let next = literal(&format!("{START}assistant"));
        format!("(ASIDE_HEADER aside {next})* ({})", endings.join(" | "))
    }

    fn arguments(&mut self, arguments: Arguments) -> String {
        match arguments {
            Arguments::Json(schema) => self.schema(schema),
            Arguments::Rule(name) => name,
        }
    }

    fn content(&mut self, output: StructuredOutput) -> String {
        match output {
            StructuredOutput::Json(schema) => self.schema(schema),
            StructuredOutput::Regex(pattern) => format!("/{}/", regex_to_lark(&pattern, "")),
            StructuredOutput::Choice(options) => {
                let options: Vec<_> = options.iter().map(|option| literal(option)).collect();
                self.rules.push(format!("CHOICE: {}", options.join(" | ")));
                "CHOICE".into()
            }
        }
    }

    fn schema(&mut self, mut schema: Value) -> String {
        let mut options = json!({"whitespace_pattern": JSON_BLANKS});
        if let Some(own) = schema.get("x-guidance") {
            json_merge(&mut options, own);
            // It may rule out blanks, and then text that is forced need never end. llguidance would
            // write all of that out ahead of the model.
            self.rules.push(r#"%llguidance {"no_forcing": true}"#.into());
        }
        if let Some(keywords) = schema.as_object_mut() {
            keywords.insert("x-guidance".into(), options);
        }
        let name = format!("schema{}", self.schemas.len());
        let grammar = GrammarWithLexer::from_json_schema(schema);
        self.schemas.push(GrammarWithLexer { name: Some(name.clone()), ..grammar });
        format!("@{name}")
    }

    /// Defines `call`, less the `opened` text that it starts with.
    fn define_call(&mut self, calls: Callable, opened: &str) {
        // Some of Mistral's models have learnt to give each call an id, and others have not.
        let id = format!("/[a-zA-Z0-9]{{{MISTRAL_ID_CHARS}}}/");
        self.rules.extend(calls.rules);
        let one = |(name, arguments): (String, Arguments)| {
            let (before, after) = calls.format.frame(&name);
            let (before, after) = (&before[opened.len()..], literal(&after));
            let arguments = self.arguments(arguments);
            match calls.format {
                CallFormat::Mistral => {
                    let (before, key) = (literal(before), literal(r#", "id": ""#));
                    format!(r#"{before} {arguments} ({key} {id} "\"")? {after}"#)
                }
                CallFormat::MistralArgs => {
                    let name = before.trim_end_matches(MISTRAL_ARGS);
                    let [name, key, marker] = [name, MISTRAL_ID, MISTRAL_ARGS].map(literal);
                    format!("{name} ({key} {id})? {marker} {arguments}")
                }
                _ => format!("{} {arguments} {after}", literal(before)),
            }
        };
        let options: Vec<_> = calls.tools.into_iter().map(one).collect();
        self.rules.push(format!("call: {}", options.join(" | ")));
    }

    /// Defines `list`, a JSON list of calls, and `items`, which is all of it after the first brace.
    fn define_list(&mut self, calls: Callable) {
        let more = if calls.several { r#"(", {" call)*"# } else { "" };
        self.rules.push(r#"list: " "? "[{" items"#.into());
        self.rules.push(format!(r#"items: call {more} "]""#));
        self.define_call(calls, "{");
    }

    fn calls(&mut self, calls: Callable) -> String {
        if let Some(marker) = calls.format.list_marker() {
            self.define_list(calls);
            return format!("{} list", literal(marker));
        }
        let body = match calls.format {
            _ if !calls.several => "call",
            format if format.separator().is_empty() => "call+",
            _ => "call (GAP call)*",
        };
        self.define_call(calls, "");
        body.into()
    }

    /// Defines `before`, which is free text up to and with the first of the `markers`.
    fn define_before(&mut self, markers: &[&str]) {
        let markers: Vec<_> = markers.iter().map(|marker| literal(marker)).collect();
        self.rules.push(format!("before[lazy]: TEXT ({})", markers.join(" | ")));
    }

    /// Free text, in which `marker` starts a call. The call has then come to the end of `opened`.
    fn calls_in_text(&mut self, calls: Callable, opened: &str, marker: &str) -> String {
        self.define_call(calls, opened);
        self.define_before(&[marker]);
        "(before call)* TEXT".into()
    }

    /// Whatever would be read as the start of a call must go on as one.
    fn text_or_calls(&mut self, calls: Callable, tokenizer: &Tokenizer) -> String {
        match calls.format {
            CallFormat::Hermes => self.calls_in_text(calls, CALL, CALL),
            CallFormat::MistralArgs => self.calls_in_text(calls, MISTRAL_CALLS, MISTRAL_CALLS),
            CallFormat::Gemma4 => self.calls_in_text(calls, GEMMA_CALL, GEMMA_CALL),
            // Models at times leave out the outer tag.
            CallFormat::QwenXml => {
                self.calls_in_text(calls, &format!("{CALL}\n{FUNCTION}"), FUNCTION)
            }
            CallFormat::Harmony => self.harmony(Some(calls), None),
            CallFormat::Mistral => {
                self.define_list(calls);
                self.define_before(&[MISTRAL_CALLS]);
                "before list | TEXT".into()
            }
            CallFormat::Granite => {
                self.define_list(calls);
                self.define_before(&[GRANITE_CALLS, CALL]);
                let thought =
                    format!(r"/\s*/ {} TEXT {}", literal(THINK.open), literal(THINK.close));
                self.rules.push(format!(r"unmarked[lazy]: ({thought})? /\s*\[\s*\{{/"));
                "before list | unmarked items | TEXT".into()
            }
            CallFormat::Llama3 => {
                let tag = tokenizer.token(PYTHON_TAG).filter(|&tag| tokenizer.is_special(tag));
                let tag = tag.map(|tag| format!("<[{tag}]>?")).unwrap_or_default();
                format!(r"{tag} {} | /\s*[^\s{{](?s:.*)/", self.calls(calls))
            }
        }
    }
}
