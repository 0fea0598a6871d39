//! The spellings that vLLM's parser takes and clap does not.

use std::ffi::OsString;

use anyhow::Result;

use super::refused;

const SHORT: [(&str, &str); 8] = [
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-ep", "enable-expert-parallel"),
    ("-q", "quantization"),
    ("-dcp", "decode-context-parallel-size"),
    ("-cc", "compilation-config"),
    ("-sc", "speculative-config"),
];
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
    while let Some(argument) = rest.next() {
        if argument == "--" {
            arguments.extend([argument].into_iter().chain(rest));
            break;
        }
        let Some((name, value)) = flag(&argument) else {
            arguments.push(argument);
            continue;
        };
        refused::check(&name)?;
        if name == "model" {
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
    Ok(arguments)
}

fn is_value(argument: &OsString) -> bool {
    !argument.as_encoded_bytes().starts_with(b"-")
}

/// A flag's long name, and what follows its `=`. The key in `--flag.key` is dropped.
fn flag(argument: &OsString) -> Option<(String, Option<&str>)> {
    let text = argument.to_str()?;
    let (name, value) = text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b)));
    let name = name.split_once('.').map_or(name, |(name, _)| name);
    let short = || SHORT.iter().find(|(short, _)| *short == name).map(|(_, long)| *long);
    Some((name.strip_prefix("--").or_else(short)?.replace('_', "-"), value))
}
