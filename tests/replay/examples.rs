//! Every example in the pages on traces, replay and steady state runs as it is written.

use std::path::Path;
use std::process::Command;

use crate::{BINARY, Desk, repository, stderr};

/// The examples' address, which is that of a server on its default port.
const USUAL_URL: &str = "http://127.0.0.1:8000";

/// The commands in the `sh` blocks of a page.
fn commands(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repository().join(page)).unwrap().replace("\\\n", "");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.flat_map(str::lines).map(str::to_owned).collect()
}

#[cfg(unix)]
#[test]
fn every_example_runs() {
    let desk = Desk::new();
    let server = desk.serve("");
    let folder = Path::new(BINARY).parent().unwrap();
    let search_path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let run = |command: &String| {
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-c", &command.replace(USUAL_URL, &server.url)]);
        let output = shell.env("PATH", &search_path).current_dir(desk.path("")).output().unwrap();
        assert!(output.status.success(), "{command}: {}", stderr(&output));
    };
    let (traces, replays) = (
        commands("docs/traces.md"),
        [commands("docs/replay.md"), commands("docs/steady-state.md")].concat(),
    );
    assert!(!traces.is_empty() && !replays.is_empty());
    // A replay mostly waits for its clock, so they run side by side.
    std::thread::scope(|scope| {
        for command in &replays {
            scope.spawn(|| run(command));
        }
        traces.iter().for_each(run);
    });
}
