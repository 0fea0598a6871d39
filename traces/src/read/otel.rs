//! OpenTelemetry's GenAI spans in OTLP JSON, as a collector's file exporter writes them.
//!
//! The names are those of the semantic conventions for generative AI, with the deprecated ones that
//! instrumentations still send.

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value, json};

use super::body::{Body, parsed};
use super::calls::{Call, Prompts};
use super::error::{Fault, Problem};
use super::format::Format;
use super::number::{self, tokens};
use super::object::Object;
use super::scan::Scan;

/// Where a record has its list: in OTLP, and in the two versions of Tempo's API.
const RESOURCE_SPANS: [&str; 3] = ["resourceSpans", "batches", "trace.resourceSpans"];
/// What shows a record to be an export. A collector may write all signals to one file.
pub(crate) const SIGNS: [&str; 5] = [
    "resourceSpans",
    "resourceMetrics",
    "resourceLogs",
    "batches.0.scopeSpans",
    "trace.resourceSpans",
];
const OPERATIONS: [&str; 4] = ["chat", "text_completion", "generate_content", "completion"];
const INPUT: &[&str] = &["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"];
const OUTPUT: &[&str] = &["gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"];
const CACHED: &[&str] =
    &["gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"];
const CACHE_WRITTEN: &[&str] =
    &["gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens"];
const CONVERSATION: &[&str] = &["gen_ai.conversation.id", "session.id"];
/// Those under `gen_ai.request.`, which a chat has under the same names.
const SAMPLING: [&str; 6] =
    ["temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed"];
/// How far up a span's ancestors are searched, which also ends a circle.
const MAX_DEPTH: usize = 64;

/// A trace's id and a span's.
type SpanId = (u64, u64);

/// The spans of a file so far.
#[derive(Default)]
pub(crate) struct Spans {
    prompts: Prompts,
    calls: Vec<(Option<SpanId>, Call)>,
    /// The parent and the conversation of every span.
    links: FxHashMap<SpanId, (Option<u64>, Option<u64>)>,
}

impl Spans {
    /// Reads one export request.
    pub(crate) fn read(&mut self, record: &Object, scan: &mut Scan) -> Result<(), Problem> {
        let key = RESOURCE_SPANS.into_iter().find(|key| record.value(key).is_some());
        for resource in key.map_or(Ok(Vec::new()), |key| record.list(key))? {
            for scope in listed(&resource, "scopeSpans")? {
                for span in listed(&scope, "spans")? {
                    let result = self.read_span(&span, scan);
                    scan.tolerate(result)?;
                }
            }
        }
        Ok(())
    }

    fn read_span(&mut self, span: &Object, scan: &mut Scan) -> Result<(), Problem> {
        let attributes = Attributes(listed(span, "attributes")?);
        let line = span.place("").line;
        let name = |key| span.optional(key, |text| Ok(number::name(text)));
        let conversation = attributes.scalar(CONVERSATION, |text| Ok(number::name(text)))?;
        let id = name("traceId")?.zip(name("spanId")?);
        let parent = name("parentSpanId")?;
        if id.is_some_and(|id| self.links.insert(id, (parent, conversation)).is_some()) {
            scan.tally("spans that were exported twice, read once", line);
            return Ok(());
        }
        let operation = attributes.json("gen_ai.operation.name");
        let generates = OPERATIONS.iter().any(|&known| operation == known);
        if !generates && !operation.is_null() {
            scan.tally("spans of agents, tools and embeddings, passed over", line);
            return Ok(());
        }
        let counts = attributes.scalar(INPUT, tokens)?.zip(attributes.scalar(OUTPUT, tokens)?);
        let Some((input, output)) = counts else {
            let what = match generates {
                true => "model calls without token counts, as failed ones are, left out",
                false => "spans that are no model calls, passed over",
            };
            scan.tally(what, line);
            return Ok(());
        };
        let start_micros = span.required("startTimeUnixNano", micros)?;
        let end_micros = span.optional("endTimeUnixNano", micros)?.unwrap_or(0).max(start_micros);
        let cached = attributes.scalar(CACHED, tokens)?;
        let written = attributes.scalar(CACHE_WRITTEN, tokens)?;
        // The conventions count the tokens read from a cache and written to it among the input.
        // Anthropic's own usage does not.
        let in_cache = cached.unwrap_or(0).saturating_add(written.unwrap_or(0));
        let input = match Some(in_cache).filter(|&cached| cached > input) {
            Some(cached) => {
                let what =
                    "spans with more cached tokens than input tokens, where the two are added";
                scan.tally(what, line);
                input.saturating_add(cached).min(crate::MAX_TOKENS)
            }
            None => input,
        };
        let content = self.prompts.add(attributes.body(), input, scan);
        let session = conversation;
        let call = Call { line, start_micros, end_micros, input, output, cached, session, content };
        self.calls.push((id, call));
        Ok(())
    }

    /// Passes the calls on. One with no conversation takes its nearest ancestor's, or its trace.
    pub(crate) fn finish(self, scan: &mut Scan) -> Result<(), Problem> {
        let Self { prompts, calls, links } = self;
        if calls.is_empty() {
            return Err(Problem::Format(format!(
                "no span is a model call with {} and {}",
                INPUT[0], OUTPUT[0]
            )));
        }
        let ancestors = |id: Option<SpanId>| {
            let parent = |id: &SpanId| Some((id.0, links.get(id)?.0?));
            std::iter::successors(id, parent).skip(1).take(MAX_DEPTH)
        };
        // A client, a gateway and a server may each report one call, and the outermost knows most.
        // A span around several calls is their sum.
        let ids: FxHashSet<SpanId> = calls.iter().filter_map(|(id, _)| *id).collect();
        let outer = |id: Option<SpanId>| ancestors(id).find(|ancestor| ids.contains(ancestor));
        let mut inner_calls: FxHashMap<SpanId, usize> = FxHashMap::default();
        for outer in calls.iter().filter_map(|(id, _)| outer(*id)) {
            *inner_calls.entry(outer).or_default() += 1;
        }
        let mut is_sum: FxHashSet<SpanId> = FxHashSet::default();
        for (&id, _) in inner_calls.iter().filter(|(_, count)| **count > 1) {
            is_sum.extend(ancestors(Some(id)).chain([id]));
        }
        let mut kept = Vec::with_capacity(calls.len());
        for (id, mut call) in calls {
            if id.is_some_and(|id| is_sum.contains(&id))
                || outer(id).is_some_and(|outer| !is_sum.contains(&outer))
            {
                scan.tally("nested spans of the same model calls, counted once", call.line);
                continue;
            }
            let inherited = || ancestors(id).find_map(|ancestor| links.get(&ancestor)?.1);
            call.session = call.session.or_else(inherited).or(id.map(|(trace, _)| trace));
            kept.push(call);
        }
        prompts.resolve(Format::OpenTelemetry, kept, scan)
    }
}

/// The objects under `key`. OTLP leaves out a list that is empty.
fn listed<'a>(object: &Object<'a>, key: &str) -> Result<Vec<Object<'a>>, Problem> {
    object.value(key).map_or(Ok(Vec::new()), |_| object.list(key))
}

fn micros(text: &str) -> Result<i64, Fault> {
    let nanos = text.parse::<u64>().ok().or_else(|| {
        text.parse::<f64>().ok().filter(|n| (0.0..1.8e19).contains(n)).map(|n| n as u64)
    });
    let micros = nanos.map(|nanos| (nanos / 1000) as i64);
    micros.ok_or_else(|| Fault::is_not(text, "a time in nanoseconds"))
}

/// A span's list of keys and values.
struct Attributes<'a>(Vec<Object<'a>>);

impl Attributes<'_> {
    fn find(&self, key: &str) -> Option<&Object<'_>> {
        self.0.iter().rfind(|attribute| attribute.text("key").as_deref() == Some(key))
    }

    /// The number or the string under the first of `keys` that there is, as `parse` reads it.
    fn scalar<T>(
        &self,
        keys: &[&str],
        parse: impl FnOnce(&str) -> Result<T, Fault>,
    ) -> Result<Option<T>, Problem> {
        let Some(attribute) = keys.iter().find_map(|key| self.find(key)) else { return Ok(None) };
        let paths = ["value.intValue", "value.stringValue", "value.doubleValue"];
        let path = paths.into_iter().find(|path| attribute.value(path).is_some());
        path.map_or(Ok(None), |path| attribute.optional(path, parse))
    }

    /// The value under `key`, which may be structured or a string of JSON.
    fn json(&self, key: &str) -> Value {
        let value = self.find(key).and_then(|attribute| attribute.value("value"));
        let value = value.and_then(|json| serde_json::from_str(json).ok());
        value.map_or(Value::Null, |value| parsed(&plain(&value)))
    }

    /// The request, if its messages were recorded whole. A string that a limit has cut is no JSON.
    fn body(&self) -> Option<Body> {
        let messages = Some(self.json("gen_ai.input.messages")).filter(Value::is_array)?;
        let mut request = json!({
            "messages": messages,
            "tools": self.json("gen_ai.tool.definitions"),
            "stop": self.json("gen_ai.request.stop_sequences"),
        });
        for key in SAMPLING {
            request[key] = self.json(&format!("gen_ai.request.{key}"));
        }
        let instructions = match self.json("gen_ai.system_instructions") {
            Value::Array(parts) => json!({"role": "system", "parts": parts}),
            Value::String(text) => json!({"role": "system", "content": text}),
            _ => return Body::of(&request),
        };
        request["messages"].as_array_mut()?.insert(0, instructions);
        Body::of(&request)
    }
}

/// OTLP's `AnyValue` as ordinary JSON.
fn plain(any: &Value) -> Value {
    let Some((kind, value)) = any.as_object().and_then(|any| any.iter().next()) else {
        return Value::Null;
    };
    let items = value["values"].as_array().into_iter().flatten();
    match kind.as_str() {
        "arrayValue" => items.map(plain).collect(),
        "kvlistValue" => {
            let pair = |pair: &Value| Some((pair["key"].as_str()?.into(), plain(&pair["value"])));
            items.filter_map(pair).collect::<Map<_, _>>().into()
        }
        // 64-bit numbers are written as strings.
        "intValue" => parsed(value),
        _ => value.clone(),
    }
}
