//! Compiles a grammar first in a process of its own, to find out what it costs.
//!
//! llguidance's own limits count nodes and not their size, so a schema of 3 kB can still ask for
//! more memory than there is. A thread cannot be stopped, but a process can.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use llguidance::Matcher;
use llguidance::api::GrammarInit;
use llguidance::toktrie::ApproximateTokEnv;

use super::{COMPILER_STACK_BYTES, GrammarSource, cause, new_factory, on_large_stack};

/// How to start a process that sets the limits below on itself and then calls [`run`](Self::run).
#[derive(Clone, Debug)]
pub struct GrammarTrial {
    /// The executable.
    pub program: PathBuf,
    /// Its arguments.
    pub arguments: Vec<OsString>,
}

impl GrammarTrial {
    /// The processor time that compiling one grammar may take.
    pub const MAX_SECONDS: u64 = 2;
    pub(crate) const MAX_MIB: u64 = 256;
    /// The memory that the process may take, with the compiler's stack.
    pub const MAX_DATA_BYTES: u64 = (Self::MAX_MIB << 20) + COMPILER_STACK_BYTES as u64;

    /// Compiles the grammar on standard input, and prints how many microseconds that took.
    pub fn run() -> io::Result<()> {
        let mut source = String::new();
        io::stdin().read_to_string(&mut source)?;
        // Loading the model's tokens would take longer than most grammars do.
        let factory =
            new_factory(&ApproximateTokEnv::single_byte_env()).map_err(io::Error::other)?;
        let compile = || {
            let grammar = GrammarInit::Serialized(
                GrammarSource(source, Default::default()).parse().map_err(cause)?,
            );
            let (rules, lexer) =
                grammar.to_internal(None, factory.limits().clone()).map_err(cause)?;
            let parser =
                factory.create_parser_from_init_default(GrammarInit::Internal(rules, lexer));
            Matcher::new(parser).compute_mask().map_err(cause)
        };
        let start = Instant::now();
        // The server meets any error itself, at the same cost.
        on_large_stack(compile).map_err(io::Error::other)?.ok();
        write!(io::stdout(), "{}", start.elapsed().as_micros())?;
        io::stdout().flush()
    }

    /// How long `source` takes to compile, or `None` if a limit ended the process.
    pub(crate) fn time(&self, source: &GrammarSource) -> io::Result<Option<Duration>> {
        let mut command = Command::new(&self.program);
        // The server's settings and secrets are not for it.
        let ours = |name: &OsString| name.as_encoded_bytes().starts_with(b"TERRACE_");
        for name in std::env::vars_os().map(|(name, _)| name).filter(ours) {
            command.env_remove(name);
        }
        command.args(&self.arguments).env("TOKIO_WORKER_THREADS", "1").env("RUST_BACKTRACE", "0");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn()?;
        // If it ends before it has read all, its status says why.
        child.stdin.take().expect("it has a pipe").write_all(source.0.as_bytes()).ok();
        let output = child.wait_with_output()?;
        match (output.status.code(), String::from_utf8_lossy(&output.stdout).parse()) {
            (None, _) => Ok(None),
            (Some(0), Ok(micros)) => Ok(Some(Duration::from_micros(micros))),
            _ => Err(io::Error::other(format!("its process ended with {}", output.status))),
        }
    }
}
