//! Shows a run on stderr as it goes: a progress bar on a terminal, and each warning once.

use std::collections::HashSet;

use indicatif::{ProgressBar, ProgressStyle};
use terrace_loadgen::replay::{Observer, Progress};
use terrace_loadgen::report::Failure;
use terrace_loadgen::sweep::SweepRun;

pub(super) struct Console {
    bar: ProgressBar,
    warned: HashSet<String>,
}

impl Console {
    pub(super) fn new() -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{elapsed_precise} {wide_bar} {pos}/{len} {msg}")?;
        Ok(Self { bar: ProgressBar::new(0).with_style(style), warned: HashSet::new() })
    }

    /// Makes room for the report.
    pub(super) fn remove_bar(&self) {
        self.bar.finish_and_clear();
    }
}

impl Observer for Console {
    fn warning(&mut self, warning: &str) {
        if self.warned.insert(warning.to_owned()) {
            self.bar.suspend(|| eprintln!("warning: {warning}"));
        }
    }

    fn failure(&mut self, Failure { kind, message }: &Failure) {
        self.warning(&format!("a request failed with {kind}: {message}"));
    }

    fn hint_failure(&mut self, Failure { kind, message }: &Failure) {
        self.warning(&format!("a hint failed with {kind}: {message}"));
    }

    fn progress(&mut self, Progress { total, ended, failed, in_flight }: Progress) {
        self.bar.set_length(total);
        self.bar.set_position(ended);
        self.bar.set_message(format!("{in_flight} in flight, {failed} failed"));
    }

    fn step(&mut self, SweepRun { rate, report, .. }: &SweepRun) {
        report.warnings.iter().for_each(|warning| self.warning(warning));
        let share = 100.0 * report.on_target_share;
        self.bar.suspend(|| eprintln!("{rate:.2} requests a second: {share:.1}% on target"));
    }
}
