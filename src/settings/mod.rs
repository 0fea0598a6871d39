//! Flags from environment variables and from a config file, for every command that runs an engine.
//!
//! Both are turned into arguments, so each flag is declared, documented and checked in one place.
//! The command line wins over the environment, and that over the file.

mod environment;
mod file;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, ValueHint, value_parser};

const CONFIG: &str = "config";
/// A command that has this flag has the engine's.
const ENGINE_FLAG: &str = "block-size";

/// A value for a flag, from outside the command line.
struct Setting {
    /// The flag's long name, or the name of a positional argument.
    key: String,
    values: Vec<String>,
    /// Where it was found, for errors.
    origin: String,
}

/// Gives `--config` to each command that takes one.
pub(crate) fn declare(root: Command) -> Command {
    let config = Arg::new(CONFIG)
        .long(CONFIG)
        .value_name("FILE.toml")
        .value_parser(value_parser!(PathBuf))
        .value_hint(ValueHint::FilePath)
        .help_heading("Engine")
        .help("Read flags from a file, as max-model-len = 4096. Variables such as TERRACE_MAX_MODEL_LEN win over it, and the command line over both");
    root.mut_subcommands(|command| match is_configurable(&command) {
        true => command.arg(config.clone()),
        false => command,
    })
}

/// `arguments` with the flags that the environment and the file add.
pub(crate) fn apply(root: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    // Whatever is wrong with the command line itself is left for the real parse to report.
    let Ok(matches) = root.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    let chosen = matches.subcommand().and_then(|(name, m)| Some((root.find_subcommand(name)?, m)));
    let Some((command, matches)) = chosen.filter(|(command, _)| is_configurable(command)) else {
        return Ok(arguments);
    };
    let variables = environment::read(root, command)?;
    let path = matches.get_one::<PathBuf>(CONFIG).cloned().or_else(|| {
        variables.iter().find(|setting| setting.key == CONFIG).map(|s| s.values[0].clone().into())
    });
    let [section, common] =
        path.map_or(Ok(Default::default()), |p| file::read(&p, root, command))?;

    let is_given =
        |arg: &&Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let (mut decided, mut added): (Vec<_>, Vec<_>) =
        (command.get_arguments().filter(is_given).collect(), Vec::new());
    for layer in [variables, section, common] {
        let above = decided.len();
        for setting in layer {
            let arg = find(command, &setting.key).expect("a setting is for this command");
            if !decided[..above].iter().any(|other| overrules(command, other, arg)) {
                added.extend(setting.arguments(arg).map_err(|e| e.context(setting.origin))?);
                decided.push(arg);
            }
        }
    }
    // A positional argument goes first, where no flag can take it for a value.
    added.sort_by_key(|argument| argument.starts_with("--"));
    arguments.splice(2..2, added.into_iter().map(OsString::from));
    Ok(arguments)
}

impl Setting {
    fn arguments(&self, arg: &Arg) -> Result<Vec<String>> {
        let is_list = matches!(arg.get_action(), ArgAction::Append);
        ensure!(is_list || self.values.len() == 1, "expected one value, not a list");
        let flag = format!("--{}", self.key);
        if !arg.get_action().takes_values() {
            return match self.values[0].to_lowercase().as_str() {
                "true" | "1" => Ok(vec![flag]),
                "false" | "0" => Ok(Vec::new()),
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

fn overrules(command: &Command, higher: &Arg, lower: &Arg) -> bool {
    let excludes = |a, b| command.get_arg_conflicts_with(a).contains(&b);
    higher == lower || excludes(higher, lower) || excludes(lower, higher)
}

fn is_configurable(command: &Command) -> bool {
    find(command, ENGINE_FLAG).is_some()
}

fn key(arg: &Arg) -> &str {
    arg.get_long().unwrap_or(arg.get_id().as_str())
}

fn find<'a>(command: &'a Command, wanted: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| key(arg) == wanted)
}

/// The key that is most like `unknown`, and how many edits away it is.
fn nearest<'a>(unknown: &str, keys: impl Iterator<Item = &'a str>) -> Option<(usize, &'a str)> {
    let likeness = |key: &&str| strsim::jaro_winkler(unknown, key);
    let by_edits = keys.map(|key| (strsim::damerau_levenshtein(unknown, key), key));
    let close = by_edits.filter(|(edits, key)| *edits <= 2 || likeness(key) > 0.8);
    close.min_by(|a, b| a.0.min(3).cmp(&b.0.min(3)).then(likeness(&b.1).total_cmp(&likeness(&a.1))))
}
