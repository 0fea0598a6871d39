//! `terrace serve`

mod api_args;
mod grammar_trial;
mod machine_args;
mod signals;
mod timing;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use terrace_hub::{Parts, locate};
use terrace_server::{
    ApiOptions, BackendKind, ClusterOptions, Engine, EngineOptions, Recording, Server, Tokenizer,
};
use tokio::net::TcpListener;

use self::api_args::ApiArgs;
use self::machine_args::MachineArgs;
use crate::cluster_args::ClusterArgs;
use crate::engine_args::{EngineArgs, count};
use crate::layout_args::LayoutArgs;

const EXAMPLES: &str = "\
Examples:
  terrace serve HuggingFaceTB/SmolLM2-135M-Instruct
  terrace serve ./my-model --quant fp8 --max-model-len 8192 --kv-host 16GiB
  TERRACE_API_KEY=$(cat key) terrace serve --config terrace.toml --host 0.0.0.0
  terrace serve Llama-3.1-70B --backend timing --hardware gb300 --tp 2";

/// Serve a model over an OpenAI-compatible API
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A Hugging Face id or a folder
    #[arg(default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The name that clients ask for [default: MODEL]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Take the tokenizer and chat template from another model
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// Write the traffic as a trace of lengths, times and salted block ids, with no text
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Requests that may wait; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().max_queued, value_parser = count(0..=1 << 20))]
    max_queued_requests: usize,
    #[arg(long = grammar_trial::FLAG, hide = true)]
    try_grammar: bool,
    #[command(flatten)]
    api: ApiArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    machine: MachineArgs,
    #[command(flatten)]
    layout: LayoutArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    if args.try_grammar {
        return grammar_trial::run();
    }
    // A port that is taken should not cost a download and a load to find out.
    let listen = || async {
        let listener = TcpListener::bind((args.host.as_str(), args.port)).await;
        listener.with_context(|| format!("cannot listen on {}:{}", args.host, args.port))
    };
    let address = listen().await?.local_addr()?;
    let (mut api, mut cluster) =
        (args.api.options(address)?, args.machine.options(&args.cluster, address)?);
    api.grammar_trial = Some(grammar_trial::command()?);
    cluster.peers.api_key = args.api.keys().into_iter().next();
    // The usual soft limit is 1,024 files, and each stream takes one.
    rlimit::increase_nofile_limit(1 << 20).ok();
    // Past a limit on file sizes, a write should fail as it does on a full disk, and not kill us.
    #[cfg(unix)]
    drop(tokio::signal::unix::signal(libc::SIGXFSZ.into())?);
    let recording = args.record.as_deref().map(|path| {
        Recording::create(path, args.engine.model.block_size)
            .with_context(|| format!("cannot record to {}", path.display()))
    });
    let recording = recording.transpose()?;

    let (engine, tokenizer) = match args.engine.backend {
        BackendKind::Timing => {
            api.sampling = args.api.sampling(args.model.as_ref())?;
            let (engine, tokenizer) = timing::engine(&args, &cluster).await?;
            (engine, args.api.adjust(tokenizer)?)
        }
        _ => real_engine(&args, &cluster, &mut api).await?,
    };
    let name = args.served_model_name.as_ref().unwrap_or(&args.model);
    let server = Server::new(name.clone(), engine, tokenizer, api)?;
    if let Some(recording) = recording {
        server.record(recording);
    }

    let (listener, stop) = (listen().await?, signals::stop()?);
    announce(name, listener.local_addr()?, cluster.peers.api_key.is_some());
    server.serve(listener, stop).await?;
    // Returning would shut the runtime down under the threads that talk to peers.
    std::process::exit(0)
}

async fn real_engine(
    args: &Args,
    cluster: &ClusterOptions,
    api: &mut ApiOptions,
) -> Result<(Engine, Tokenizer)> {
    ensure!(
        args.layout == LayoutArgs::default(),
        "--hardware, --tp and their like describe a modelled machine, and need --backend timing"
    );
    let mut options = args.engine.options()?;
    options.max_queued = args.max_queued_requests;
    let folder = args.engine.locate(&args.model, args.tokenizer.is_none()).await?;
    terrace_spec::ModelSpec::from_folder(&folder, terrace_spec::Purpose::Serve)?;
    let tokenizer =
        other_tokenizer(args).await?.map_or_else(|| args.engine.tokenizer(&folder), Ok)?;
    let tokenizer = args.api.adjust(tokenizer)?;
    api.sampling = args.api.sampling(&folder)?;
    Ok((Engine::load(&folder, &options, cluster)?, tokenizer))
}

/// The one that `--tokenizer` names.
async fn other_tokenizer(args: &Args) -> Result<Option<Tokenizer>> {
    let Some(other) = &args.tokenizer else { return Ok(None) };
    let folder = locate(other, Parts { tokenizer: true, weights: false }).await?;
    Ok(Some(Tokenizer::from_folder(&folder)?))
}

fn announce(name: &str, bound: SocketAddr, has_key: bool) {
    if !has_key && !bound.ip().is_loopback() {
        tracing::warn!("anyone who can reach {bound} may use this server; see --api-key");
    }
    let key = if has_key { r#" -H "Authorization: Bearer $KEY""# } else { "" };
    let reachable = match bound.ip().is_unspecified() {
        true => SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())),
        false => bound,
    };
    println!("Serving {name} at http://{bound}\nTry it:");
    println!(
        r#"  curl http://{reachable}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{{"messages": [{{"role": "user", "content": "Hello!"}}], "max_tokens": 64}}'"#
    );
}
