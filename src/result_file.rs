//! A file that a command writes beside its output. It is opened first, so that a bad path costs no run.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use terrace_loadgen::load::Workload;
use terrace_planner::html::Subject;
use terrace_traces::Replacement;
use terrace_traces::stats::Reuse;

pub(crate) struct ResultFile {
    path: PathBuf,
    pub(crate) file: Replacement,
}

impl ResultFile {
    /// The file that a flag names, if it was given.
    pub(crate) fn create(path: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let file = Replacement::create(path).with_context(|| cannot_write(path))?;
        Ok(Some(Self { path: path.into(), file }))
    }

    /// Lets `write` finish it, and gives it its name.
    pub(crate) fn commit(
        mut self,
        write: impl FnOnce(&Path, &mut Replacement) -> io::Result<()>,
    ) -> Result<()> {
        let written = write(&self.path, &mut self.file);
        written.and_then(|()| self.file.commit()).with_context(|| cannot_write(&self.path))
    }

    pub(crate) fn commit_text(self, text: &str) -> Result<()> {
        self.commit(|_, file| file.write_all(text.as_bytes()))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// What an HTML report of a load is about.
pub(crate) fn subject(model: Option<&str>, trace: Option<&Path>, workload: &Workload) -> Subject {
    let model = model.map(|model| format!("{model} on ")).unwrap_or_default();
    let name = trace.and_then(Path::file_name).map(|name| format!(" of {}", name.display()));
    let requests = workload.trace().requests().len();
    let title = format!("{model}{requests} requests{}", name.unwrap_or_default());
    Subject { title, reuse: Reuse::of(workload.trace()) }
}
