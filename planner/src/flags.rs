//! The arguments of `terrace simulate` as data, so that a run can be varied and then repeated.

use terrace_loadgen::workload::Workload;

use crate::PlannerError;
use crate::assess::{Assessment, Scenario};

/// Reads flags as `terrace simulate` does. Every run of a comparison or a plan is made from flags,
/// so the arguments that it prints cannot differ from what it ran.
pub trait Reader: Sync {
    /// The deployment and the goal that `flags` describe.
    fn scenario(&self, flags: &Flags) -> Result<Scenario, PlannerError>;

    /// The load that they describe.
    fn workload(&self, flags: &Flags) -> Result<Workload, PlannerError>;

    /// Is told that one more simulation has ended, without a report if it was given up.
    fn progress(&self, _run: Option<&Assessment>) {}
}

/// A trace and flags, in the order in which they were first set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// The trace's path.
    pub trace: Option<String>,
    /// Each flag without its dashes, and its value unless it is a switch.
    named: Vec<(String, Option<String>)>,
}

impl Flags {
    /// The flags that describe split pools.
    pub const SPLIT: [&str; 9] = [
        "prefill-workers",
        "prefill-tp",
        "prefill-dp",
        "prefill-ep",
        "decode-workers",
        "decode-tp",
        "decode-dp",
        "decode-ep",
        "pools-apart",
    ];
    /// Those that describe one pool.
    pub const ONE_POOL: [&str; 4] = ["workers", "tp", "dp", "ep"];

    /// Whether a flag is set.
    pub fn has(&self, name: &str) -> bool {
        self.named.iter().any(|(own, _)| own == name)
    }

    /// The value of a flag.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.named.iter().find(|(own, _)| own == name)?.1.as_deref()
    }

    /// The value of a flag that is a count.
    pub fn count(&self, name: &str) -> Option<usize> {
        self.get(name)?.parse().ok()
    }

    /// The same with this value for a flag.
    #[must_use]
    pub fn with(self, name: &str, value: impl ToString) -> Self {
        self.set(name, Some(value.to_string()))
    }

    /// The same with a switch turned on.
    #[must_use]
    pub fn on(self, name: &str) -> Self {
        self.set(name, None)
    }

    /// The same with none of these flags.
    #[must_use]
    pub fn without(mut self, names: &[&str]) -> Self {
        self.named.retain(|(own, _)| !names.contains(&own.as_str()));
        self
    }

    /// The arguments, a word each.
    pub fn words(&self) -> Vec<String> {
        // A word that starts with a dash would be read as a flag.
        let trace = self.trace.iter().map(|path| match path.starts_with('-') && path != "-" {
            true => format!("./{path}"),
            false => path.clone(),
        });
        let named = self.named.iter().flat_map(|(name, value)| match value {
            Some(value) if value.starts_with('-') => vec![format!("--{name}={value}")],
            _ => std::iter::once(format!("--{name}")).chain(value.clone()).collect(),
        });
        trace.chain(named).collect()
    }

    fn set(mut self, name: &str, value: Option<String>) -> Self {
        match self.named.iter_mut().find(|(own, _)| own == name) {
            Some(flag) => flag.1 = value,
            None => self.named.push((name.into(), value)),
        }
        self
    }
}

/// The line that a shell turns into `terrace simulate` with these arguments.
pub(crate) fn simulate_command(words: &[String]) -> String {
    let quoted = words.iter().map(|word| shlex::try_quote(word).unwrap_or(word.into()));
    format!("terrace simulate {}", quoted.collect::<Vec<_>>().join(" "))
}
