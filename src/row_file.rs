//! The file of `--rows`, with a row for each measured request of each stage.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use terrace_loadgen::report::{Outcome, RowFormat, Rows};
use terrace_loadgen::workload::Workload;

use crate::result_file::{ResultFile, cannot_write};

pub(crate) struct RowFile<'a> {
    path: &'a Path,
    /// The first error ends the writing.
    rows: io::Result<Rows<ResultFile>>,
    stage: Option<usize>,
    /// The stage's outcomes, if they are to be put in the trace's order. A trace that loops has no
    /// bound on its requests, so those are written as they end.
    held: Option<Vec<Outcome>>,
}

impl<'a> RowFile<'a> {
    /// The file that the flag names, if it was given.
    pub(crate) fn create(path: Option<&'a Path>) -> Result<Option<Self>> {
        Ok(path.zip(ResultFile::create(path)?).map(|(path, file)| Self {
            path,
            rows: Ok(Rows::new(RowFormat::of(path), file)),
            stage: None,
            held: None,
        }))
    }

    /// Goes on to the next stage.
    pub(crate) fn begin(&mut self, workload: &Workload) {
        self.write_held();
        self.stage = Some(self.stage.map_or(0, |stage| stage + 1));
        self.held = workload.duration().is_none().then(Vec::new);
    }

    pub(crate) fn push(&mut self, outcome: &Outcome) {
        match (&mut self.held, &mut self.rows) {
            (Some(held), _) => held.push(outcome.clone()),
            (None, Ok(rows)) => {
                if let Err(error) = rows.write(self.stage.unwrap_or(0), outcome) {
                    self.rows = Err(error);
                }
            }
            (None, Err(_)) => {}
        }
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.write_held();
        self.rows.and_then(Rows::finish).with_context(|| cannot_write(self.path))?.commit()
    }

    fn write_held(&mut self) {
        let mut held = self.held.take().unwrap_or_default();
        held.sort_unstable_by_key(|outcome| outcome.request);
        held.iter().for_each(|outcome| self.push(outcome));
    }
}
