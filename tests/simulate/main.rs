//! `simulate`, `validate`, `calibrate` and `serve --backend timing`, run as a user runs them.

mod command_line;
mod served;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_terrace");

/// `terrace` with the words of `arguments`, in `folder`.
fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split_whitespace()).current_dir(folder);
    command
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The report of a command that must succeed.
#[track_caller]
fn json(folder: &Path, arguments: &str) -> Value {
    let output = command(folder, arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", stderr(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The stderr of a command that must fail and print no result.
#[track_caller]
fn error(folder: &Path, arguments: &str) -> String {
    let output = command(folder, arguments).output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{arguments}");
    stderr(&output)
}
