//! `terrace completions`

use anyhow::Result;
use clap_complete::Shell;

use crate::output;

/// Print the script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  terrace completions bash > ~/.local/share/bash-completion/completions/terrace
  terrace completions zsh > ~/.zfunc/_terrace
  terrace completions fish > ~/.config/fish/completions/terrace.fish")]
pub(crate) struct Args {
    /// The shell
    shell: Shell,
}

pub(crate) fn run(args: &Args, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "terrace", &mut script);
    output::to_stdout(|out| out.write_all(&script))
}
