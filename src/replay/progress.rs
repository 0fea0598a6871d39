//! Shows a run on stderr as it goes: a progress bar on a terminal, and each warning once. Also
//! keeps what the rows and the page need of each request.

use std::collections::HashSet;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use terrace_loadgen::replay::{Observer, Progress};
use terrace_loadgen::report::{Failure, Outcome, Report, UNSTEADY};
use terrace_loadgen::sweep::SweepRun;
use terrace_loadgen::workload::Workload;
use terrace_planner::html::Samples;

use crate::row_file::RowFile;

pub(super) struct Console<'a> {
    bar: ProgressBar,
    warned: HashSet<String>,
    pub(super) rows: Option<RowFile<'a>>,
    /// Those of each stage, if there is to be a page.
    pub(super) samples: Option<Vec<Samples>>,
}

impl<'a> Console<'a> {
    pub(super) fn new(rows: Option<RowFile<'a>>, has_page: bool) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{elapsed_precise} {wide_bar} {msg}")?;
        let bar = ProgressBar::new(0).with_style(style);
        Ok(Self { bar, warned: HashSet::new(), rows, samples: has_page.then(Vec::new) })
    }

    /// Goes on to the next stage.
    pub(super) fn begin(&mut self, workload: &Workload) {
        self.rows.iter_mut().for_each(|rows| rows.begin(workload));
        self.samples.iter_mut().for_each(|samples| samples.push(Samples::default()));
    }

    /// Says in one line how one of several runs went.
    pub(super) fn summarize(&self, load: &str, report: &Report) {
        let share = 100.0 * report.on_target_share;
        self.bar.suspend(|| match report.requests {
            0 => eprintln!("{load}: no requests"),
            _ => eprintln!("{load}: {share:.1}% on target"),
        });
    }

    /// Makes room for the report.
    pub(super) fn remove_bar(&self) {
        self.bar.finish_and_clear();
    }
}

impl Observer for Console<'_> {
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

    fn ended(&mut self, outcome: &Outcome) {
        if !outcome.is_warmup {
            self.rows.iter_mut().for_each(|rows| rows.push(outcome));
            let samples = self.samples.as_mut().and_then(|samples| samples.last_mut());
            samples.into_iter().for_each(|samples| samples.push(outcome));
        }
    }

    fn progress(&mut self, progress: Progress) {
        let Progress { total, elapsed, window, ended, failed, in_flight } = progress;
        let (done, all, count) = match total {
            Some(total) => (ended, total, format!("{ended}/{total}")),
            None if window.end == Duration::MAX => (0, 1, ended.to_string()),
            None => (elapsed.as_millis() as u64, window.end.as_millis() as u64, ended.to_string()),
        };
        let phase = match elapsed {
            _ if elapsed < window.start => ", warming up",
            _ if elapsed >= window.end => ", waiting for the last answers",
            _ => "",
        };
        self.bar.set_length(all);
        self.bar.set_position(done.min(all));
        self.bar
            .set_message(format!("{count} ended, {in_flight} in flight, {failed} failed{phase}"));
    }

    fn step(&mut self, SweepRun { rate, report, .. }: &SweepRun) {
        // Most rates of a sweep are not meant to be steady.
        let lasting = report.warnings.iter().filter(|warning| !warning.starts_with(UNSTEADY));
        lasting.for_each(|warning| self.warning(warning));
        self.summarize(&format!("{rate:.2} requests a second"), report);
    }
}
