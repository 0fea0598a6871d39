//! The config file: flags as TOML keys, for all commands or in a table for one.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Command;
use toml::{Table, Value};

use super::setting::{CONFIG, Setting, find, is_configurable, key, nearest};
use crate::{output, vllm};

const VERSION: i64 = 1;

/// The settings for `command`: those of its own table, and the common ones. The keys of the other
/// tables are checked too.
pub(super) fn read(path: &Path, root: &Command, command: &Command) -> Result<[Vec<Setting>; 2]> {
    let file = path.display().to_string();
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {file}"))?;
    let is_yaml = path.extension().is_some_and(|end| end == "yaml" || end == "yml");
    let advice = " (--config reads TOML, not vLLM's YAML: write `key: value` as `key = \"value\"`)";
    let mut table = parse(&text).context(file.clone() + if is_yaml { advice } else { "" })?;
    let commands: Vec<_> = root.get_subcommands().filter(|each| is_configurable(each)).collect();
    let mut own = Vec::new();
    for &each in &commands {
        let name = each.get_name();
        let Some(section) = table.remove(name) else { continue };
        let Value::Table(section) = section else { bail!("{file}: `{name}` must be a table") };
        let found = settings(section, &format!("{file}, in [{name}]"), &[each], &[])?;
        if name == command.get_name() {
            own = found;
        }
    }
    let names: Vec<_> = commands.iter().map(|each| each.get_name()).chain(["version"]).collect();
    let (common, unused): (Vec<_>, Vec<_>) = settings(table, &file, &commands, &names)?
        .into_iter()
        .partition(|setting| find(command, &setting.key).is_some());
    if !unused.is_empty() {
        let keys: Vec<_> = unused.into_iter().map(|setting| setting.key).collect();
        let name = command.get_name();
        output::notes(&[format!("{file}: {name} has no use for {}", keys.join(", "))]);
    }
    Ok([own, common])
}

fn parse(text: &str) -> Result<Table> {
    // The error's own display quotes the line, which may hold a key.
    let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("line {line} is not valid TOML (key = \"value\"): {}", error.message())
    })?;
    match table.remove("version") {
        None | Some(Value::Integer(VERSION)) => Ok(table),
        Some(Value::String(quoted)) if quoted.parse() == Ok(VERSION) => Ok(table),
        Some(other) => bail!("this release reads `version = {VERSION}`, not {other}"),
    }
}

/// `others` are the further names that could have been meant.
fn settings(
    table: Table,
    place: &str,
    commands: &[&Command],
    others: &[&str],
) -> Result<Vec<Setting>> {
    let flags = commands.iter().flat_map(|command| command.get_arguments()).map(key);
    let flags: Vec<_> = flags.filter(|&flag| flag != CONFIG).collect();
    let mut settings: Vec<Setting> = Vec::new();
    for (written, value) in table {
        let (key, origin) = (written.replace('_', "-"), format!("{place}: `{written}`"));
        if !flags.contains(&key.as_str()) {
            vllm::refused::check(&key).context(place.to_owned())?;
            let known = flags.iter().chain(others).copied();
            match nearest(key.trim_start_matches('-').to_lowercase().as_str(), known) {
                Some((_, meant)) => {
                    bail!("{place}: unknown key `{written}`; did you mean `{meant}`?")
                }
                None => bail!("{place}: unknown key `{written}`; the keys are the flags in --help"),
            }
        }
        ensure!(settings.iter().all(|other| other.key != key), "{origin} is set twice");
        let values = match value {
            Value::Array(list) => list.into_iter().map(text).collect::<Result<_>>(),
            single => text(single).map(|text| vec![text]),
        };
        settings.push(Setting { key, values: values.context(origin.clone())?, origin });
    }
    Ok(settings)
}

fn text(value: Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text,
        Value::Float(number) => number.to_string(),
        Value::Table(table) => serde_json::to_string(&table)?,
        Value::Array(_) => bail!("a list cannot hold lists"),
        other => other.to_string(),
    })
}
