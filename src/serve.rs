//! `terrace serve`

mod api_args;
mod args;
mod grammar_trial;
mod machine_args;
mod signals;
mod timing;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use terrace_server::{
    ApiOptions, BackendKind, ClusterOptions, Engine, Recording, Server, Tokenizer,
};
use tokio::net::TcpListener;

pub(crate) use self::args::Args;
use self::args::other_tokenizer;
use crate::layout_args::LayoutArgs;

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
    cluster.model_name.clone_from(&args.model);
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
