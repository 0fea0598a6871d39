//! Keeps the flags of a simulation as they were given, and reads variations of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, bail};
use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use terrace_loadgen::workload::Workload;
use terrace_planner::PlannerError;
use terrace_planner::assess::{Assessment, Scenario};
use terrace_planner::cost::Terms;
use terrace_planner::flags::{Flags, Reader};
use terrace_spec::ModelSpec;
use terrace_timing::Profile;
use terrace_traces::Trace;
use tokio::runtime::Handle;

use crate::layout_args::architecture;
use crate::read_args::ReadArgs;
use crate::scenario_args::ScenarioArgs;
use crate::search_progress::SearchProgress;

/// The flags of [`ScenarioArgs`] that were given. What one of them needs may be added later.
pub(crate) struct GivenFlags(pub(crate) Flags);

fn simulate() -> Command {
    ScenarioArgs::augment_args(Command::new("terrace simulate")).no_binary_name(true)
}

impl Args for GivenFlags {
    fn augment_args(command: Command) -> Command {
        let command = ScenarioArgs::augment_args(command);
        command.mut_args(|arg| arg.requires(Resettable::Reset).required(false))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for GivenFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Flags::default();
        for arg in simulate().get_arguments() {
            let id = arg.get_id().as_str();
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let values = matches.get_raw(id).into_iter().flatten().map(|raw| raw.to_string_lossy());
            let value = values.collect::<Vec<_>>().join(",");
            match arg.get_long() {
                None => flags.trace = Some(value),
                Some(name) if arg.get_action().takes_values() => flags = flags.with(name, value),
                Some(name) => flags = flags.on(name),
            }
        }
        Ok(Self(flags))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// `flags` with a value for one more, which for a switch is `on` or `off`. `default` takes it away.
pub(crate) fn set(flags: Flags, name: &str, value: &str) -> Result<Flags> {
    let command = simulate();
    let Some(arg) = command.get_arguments().find(|arg| arg.get_long() == Some(name)) else {
        bail!(
            "--vary: `{name}` is not a flag that describes a simulation; see `terrace compare --help`"
        );
    };
    Ok(match value {
        "default" => flags.without(&[name]),
        _ if arg.get_action().takes_values() => flags.with(name, value),
        "on" | "true" | "yes" => flags.on(name),
        "off" | "false" | "no" => flags.without(&[name]),
        _ => bail!("--vary: --{name} is a switch, so its values are on and off, not `{value}`"),
    })
}

/// What was read from files, by the flags that name it.
struct Shelf<T>(Mutex<HashMap<Vec<Option<String>>, Arc<T>>>);

impl<T> Shelf<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(
        &self,
        flags: &Flags,
        names: &[&str],
        read: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let value =
            |name: &&str| flags.has(name).then(|| flags.get(name).unwrap_or_default().into());
        let key: Vec<_> = names.iter().map(value).collect();
        let books = || self.0.lock().expect("nothing panics under the lock");
        if let Some(known) = books().get(&key) {
            return Ok(known.clone());
        }
        let read = Arc::new(read()?);
        books().insert(key, read.clone());
        Ok(read)
    }
}

/// Reads each file once. Its calls block, so they must not be made from async code.
pub(crate) struct FlagReader {
    runtime: Handle,
    progress: SearchProgress,
    profiles: Shelf<Profile>,
    models: Shelf<ModelSpec>,
    terms: Shelf<Terms>,
    traces: Shelf<Trace>,
}

impl FlagReader {
    /// Runs `work` with a reader that shows progress.
    pub(crate) fn with<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let reader = Self {
            runtime: Handle::current(),
            progress: SearchProgress::new()?,
            profiles: Shelf::new(),
            models: Shelf::new(),
            terms: Shelf::new(),
            traces: Shelf::new(),
        };
        tokio::task::block_in_place(|| work(&reader))
    }

    fn read_scenario(&self, flags: &Flags) -> Result<Scenario> {
        let args = parse(flags)?;
        let model = || self.runtime.block_on(architecture(&args.model, &args.engine));
        args.scenario(
            self.profiles.get(flags, &["hardware"], || args.layout.profile())?,
            self.models.get(flags, &["model", "revision"], model)?,
            self.terms.get(flags, &["prices", "rented", "whole-racks"], || args.cost.terms())?,
        )
    }

    fn read_workload(&self, flags: &Flags) -> Result<Workload> {
        let args = parse(&flags.clone().without(&Flags::SPLIT))?;
        if let Some(flag) = args.load.levels()?.first().map(|level| level.flag()) {
            bail!(
                "stages are for `simulate` and `replay`; give --{flag} one value here, or rank \
                 several with `terrace compare --vary {flag}=A,B`"
            );
        }
        let reading = ReadArgs::augment_args(Command::new("read"));
        let names = reading.get_arguments().filter_map(|arg| arg.get_long());
        let names: Vec<_> = names.chain(["limit", "isl", "osl", "requests", "duration"]).collect();
        let trace =
            self.traces.get(flags, &names, || self.runtime.block_on(args.load.requests()))?;
        args.workload(&args.load.load(), Trace::clone(&trace))
    }
}

impl Reader for FlagReader {
    fn scenario(&self, flags: &Flags) -> Result<Scenario, PlannerError> {
        self.read_scenario(flags).map_err(in_words)
    }

    fn workload(&self, flags: &Flags) -> Result<Workload, PlannerError> {
        self.read_workload(flags).map_err(in_words)
    }

    fn progress(&self, run: Option<&Assessment>) {
        self.progress.add(run);
    }
}

pub(crate) fn in_words(error: anyhow::Error) -> PlannerError {
    PlannerError::Invalid(format!("{error:#}"))
}

fn parse(flags: &Flags) -> Result<ScenarioArgs> {
    let matches = simulate().try_get_matches_from(flags.words());
    matches.and_then(|matches| ScenarioArgs::from_arg_matches(&matches)).map_err(|error| {
        // The usage that follows the cause is that of another command.
        let text = error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        anyhow!("{}", cause.split_whitespace().collect::<Vec<_>>().join(" "))
    })
}
