//! One setting from the environment or a file, and the flag that it stands for.

use anyhow::{Result, anyhow, ensure};
use clap::{Arg, ArgAction, Command};

pub(super) const CONFIG: &str = "config";

/// A command that has this flag has the engine's.
const ENGINE_FLAG: &str = "block-size";

/// A value for a flag, from outside the command line.
pub(super) struct Setting {
    /// The flag's long name, or the name of a positional argument.
    pub(super) key: String,
    pub(super) values: Vec<String>,
    /// Where it was found, for errors.
    pub(super) origin: String,
}

impl Setting {
    pub(super) fn arguments(&self, command: &Command, arg: &Arg) -> Result<Vec<String>> {
        let is_list = matches!(arg.get_action(), ArgAction::Append);
        ensure!(is_list || self.values.len() == 1, "expected one value, not a list");
        let flag = format!("--{}", self.key);
        if !arg.get_action().takes_values() {
            return match self.values[0].to_lowercase().as_str() {
                "true" | "1" => Ok(vec![flag]),
                "false" | "0" => {
                    let opposite = find(command, &format!("no-{}", self.key));
                    Ok(opposite.iter().map(|arg| format!("--{}", key(arg))).collect())
                }
                other => Err(anyhow!("expected true or false, not `{other}`")),
            };
        }
        let one = |value: &String| {
            check(arg, value)?;
            Ok(if arg.is_positional() { value.clone() } else { format!("{flag}={value}") })
        };
        self.values.iter().map(one).collect()
    }
}

/// Parses a value by itself, so that an error can say where it came from.
fn check(arg: &Arg, value: &str) -> Result<()> {
    let alone = Arg::new("value")
        .value_parser(arg.get_value_parser().clone())
        .value_delimiter(arg.get_value_delimiter());
    let parsed = Command::new("").arg(alone).try_get_matches_from(["", "--", value]);
    parsed.map(drop).map_err(|error| {
        let text = error.to_string().replace(" for '[value]'", "");
        let first = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        anyhow!("{}", first.split_whitespace().collect::<Vec<_>>().join(" "))
    })
}

pub(super) fn overrules(command: &Command, higher: &Arg, lower: &Arg) -> bool {
    let excludes = |a, b| command.get_arg_conflicts_with(a).contains(&b);
    higher == lower || excludes(higher, lower) || excludes(lower, higher)
}

pub(super) fn is_configurable(command: &Command) -> bool {
    find(command, ENGINE_FLAG).is_some()
}

pub(super) fn key(arg: &Arg) -> &str {
    arg.get_long().unwrap_or(arg.get_id().as_str())
}

pub(super) fn find<'a>(command: &'a Command, wanted: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| key(arg) == wanted)
}

/// The key that is most like `unknown`, and how many edits away it is.
pub(super) fn nearest<'a>(
    unknown: &str,
    keys: impl Iterator<Item = &'a str>,
) -> Option<(usize, &'a str)> {
    let likeness = |key: &&str| strsim::jaro_winkler(unknown, key);
    let by_edits = keys.map(|key| (strsim::damerau_levenshtein(unknown, key), key));
    let close = by_edits.filter(|(edits, key)| *edits <= 2 || likeness(key) > 0.8);
    close.min_by(|a, b| a.0.min(3).cmp(&b.0.min(3)).then(likeness(&b.1).total_cmp(&likeness(&a.1))))
}
