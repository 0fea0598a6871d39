//! The spellings that vLLM's parser takes and clap does not.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::refused;

const SHORT: &[(&str, &str)] = &[
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-ep", "enable-expert-parallel"),
    ("-q", "quantization"),
    ("-dcp", "decode-context-parallel-size"),
    ("-pcp", "prefill-context-parallel-size"),
    ("-dpl", "data-parallel-size-local"),
    ("-dpa", "data-parallel-address"),
    ("-dpp", "data-parallel-rpc-port"),
    ("-dpr", "data-parallel-start-rank"),
    ("-asc", "api-server-count"),
    ("-ac", "attention-config"),
    ("--device-memory-utilization", "gpu-memory-utilization"),
    ("-cc", "compilation-config"),
    ("-sc", "speculative-config"),
];
/// Values of refused flags that ask for what Terrace does anyway.
const IDLE: &[(&str, &[&str])] = &[
    ("tokenizer-mode", &["auto", "hf"]),
    ("config-format", &["auto", "hf"]),
    ("chat-template-content-format", &["auto"]),
    ("runner", &["auto", "generate"]),
    ("task", &["auto", "generate"]),
    ("model-impl", &["auto"]),
    ("scheduling-policy", &["fcfs"]),
    ("stream-interval", &["1"]),
    ("swap-space", &["0"]),
    ("cpu-offload-gb", &["0"]),
    ("mm-processor-cache-gb", &["0"]),
];
/// Flags that take a JSON object, whose keys may also come one by one as `--flag.key value`.
const OBJECTS: [&str; 2] = ["speculative-config", "kv-events-config"];
/// Flags that take several values in a row.
const LISTS: [&str; 3] = ["served-model-name", "api-key", "limit-mm-per-prompt"];

/// The arguments of `terrace serve` as clap takes them. Those of other commands stay as they are.
pub(crate) fn respell(mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    if arguments.get(1).is_none_or(|command| command != "serve") {
        return Ok(arguments);
    }
    let given = arguments.split_off(2);
    // Until the model is named, a word after a list's first value is the model.
    let has_model = given.first().is_some_and(is_value)
        || given.iter().filter_map(flag).any(|(name, _)| name == "model");
    let mut rest = given.into_iter().peekable();
    let (mut refusals, mut objects) = (Vec::new(), BTreeMap::<String, Value>::new());
    while let Some(argument) = rest.next() {
        if argument == "--" {
            arguments.extend([argument].into_iter().chain(rest));
            break;
        }
        let Some((name, value)) = flag(&argument) else {
            arguments.push(argument);
            continue;
        };
        let is_idle = |value: &str| {
            IDLE.iter().any(|(flag, values)| *flag == name && values.contains(&value))
        };
        let next_is_idle = |next: &OsString| next.to_str().is_some_and(is_idle);
        if value.map_or_else(|| rest.next_if(next_is_idle).is_some(), is_idle) {
            continue;
        } else if let Err(refusal) = refused::check(&name) {
            refusals.push(refusal.to_string());
        } else if let Some(key) = key(&argument).filter(|_| OBJECTS.contains(&name.as_str())) {
            let text = value.map(OsString::from).or_else(|| rest.next_if(is_value));
            let text = text.unwrap_or_default().to_string_lossy().into_owned();
            objects.entry(name).or_default()[key] = text.parse().unwrap_or(Value::String(text));
        } else if name == "model" {
            let model = value.map(OsString::from).or_else(|| rest.next_if(is_value));
            arguments.insert(2, model.unwrap_or(argument));
        } else if let Some(value) = value {
            arguments.push(format!("--{name}={value}").into());
        } else {
            let long = OsString::from(format!("--{name}"));
            arguments.push(long.clone());
            if has_model && LISTS.contains(&name.as_str()) {
                arguments.extend(rest.next_if(is_value));
                while let Some(value) = rest.next_if(is_value) {
                    arguments.extend([long.clone(), value]);
                }
            }
        }
    }
    arguments.splice(2..2, objects.iter().map(|(name, keys)| format!("--{name}={keys}").into()));
    refusals.dedup();
    ensure!(refusals.is_empty(), "{}", refusals.join(". "));
    Ok(arguments)
}

fn is_value(argument: &OsString) -> bool {
    !argument.as_encoded_bytes().starts_with(b"-")
}

/// The key in `--flag.key`.
fn key(argument: &OsString) -> Option<String> {
    Some(argument.to_str()?.split('=').next()?.split_once('.')?.1.replace('-', "_"))
}

/// A flag's long name, and what follows its `=`. The key in `--flag.key` is dropped.
fn flag(argument: &OsString) -> Option<(String, Option<&str>)> {
    let text = argument.to_str()?;
    let (name, value) = text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b)));
    let name = name.split_once('.').map_or(name, |(name, _)| name);
    let name = if name.starts_with("-O") { "--optimization-level" } else { name };
    let short = SHORT.iter().find(|(short, _)| *short == name).map(|(_, long)| *long);
    Some((short.or_else(|| name.strip_prefix("--"))?.replace('_', "-"), value))
}
