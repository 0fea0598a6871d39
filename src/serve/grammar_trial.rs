//! The server starts this same program to try each new grammar under limits.

use anyhow::{Context, Result};
use rlimit::Resource;
use terrace_server::GrammarTrial;

/// The hidden flag of `serve` for that.
pub(super) const FLAG: &str = "try-grammar";

pub(super) fn command() -> Result<GrammarTrial> {
    // This path stays the running program's even after an upgrade has replaced its file.
    let program = match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => std::env::current_exe().context("cannot find this program's own file")?,
    };
    Ok(GrammarTrial { program, arguments: vec!["serve".into(), format!("--{FLAG}").into()] })
}

pub(super) fn run() -> Result<()> {
    for (resource, most) in [
        (Resource::CORE, 0),
        (Resource::CPU, GrammarTrial::MAX_SECONDS),
        (Resource::DATA, GrammarTrial::MAX_DATA_BYTES),
    ] {
        let most = most.min(resource.get_hard()?);
        resource.set(most, most)?;
    }
    Ok(GrammarTrial::run()?)
}
