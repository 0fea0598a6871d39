//! The `terrace` command line.

mod bench;
mod calibrate;
mod cluster_args;
mod engine_args;
mod eval;
mod layout_args;
mod load_args;
mod output;
mod read_args;
mod replay;
mod serve;
mod simulate;
mod tokenizer;
mod trace;
mod validate;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// An LLM serving engine built around a tiered KV cache.
#[derive(Parser)]
#[command(name = "terrace", version)]
enum Command {
    Serve(Box<serve::Args>),
    Bench(bench::Args),
    Eval(eval::Args),
    Trace(trace::Args),
    Replay(Box<replay::Args>),
    Simulate(Box<simulate::Args>),
    Calibrate(calibrate::Args),
    Validate(validate::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "error,terrace=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();

    let result = match command {
        Command::Serve(args) => serve::run(*args).await,
        Command::Bench(args) => bench::run(args).await,
        Command::Eval(args) => eval::run(args).await,
        Command::Trace(args) => trace::run(args).await,
        Command::Replay(args) => replay::run(*args).await,
        Command::Simulate(args) => simulate::run(*args).await,
        Command::Calibrate(args) => calibrate::run(&args),
        Command::Validate(args) => validate::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
