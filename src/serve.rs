//! `terrace serve`

mod api_args;
mod args;
mod draft_model;
mod grammar_trial;
mod kv_events;
mod machine_args;
mod signals;
mod timing;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use terrace_planner::scenario::Need;
use terrace_scheduler::Role;
use terrace_server::{
    ApiOptions, BackendKind, ClusterOptions, Engine, Recording, Server, Tokenizer,
};
use tokio::net::TcpListener;

pub(crate) use self::args::Args;
use self::args::other_tokenizer;
use crate::layout_args::LayoutArgs;

pub(crate) async fn run(mut args: Args) -> Result<()> {
    if args.try_grammar {
        return grammar_trial::run();
    }
    // SAFETY: no task has been started, so the other threads are idle.
    unsafe { args.machine.configure_ucx() };
    args.vllm.apply(&mut args.engine, &mut args.cluster, &mut args.layout)?;
    // A port that is taken should not cost a download and a load to find out.
    let (host, port) = (args.host.clone(), args.port);
    let listen = || async {
        let listener = TcpListener::bind((host.as_str(), port)).await;
        listener.and_then(deepen_backlog).with_context(|| format!("cannot listen on {host}:{port}"))
    };
    let address = listen().await?.local_addr()?;
    let (mut api, mut cluster) =
        (args.api.options(address)?, args.machine.options(&args.cluster, address)?);
    api.grammar_trial = Some(grammar_trial::command()?);
    api.prefix_caching = !args.no_enable_prefix_caching;
    let shares_blocks = cluster.peers.role != Role::Both
        || !cluster.peers.urls.is_empty()
        || !cluster.kv_disk.is_zero();
    ensure!(
        api.prefix_caching || !shares_blocks,
        "--role, --kv-peer and --kv-disk find blocks by their prefix: leave them out, or --no-enable-prefix-caching"
    );
    let kv_events = kv_events::check(args.kv_events_config.take(), &api, address)?;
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

    let (mut engine, tokenizer) = match args.engine.backend {
        BackendKind::Timing => {
            api.sampling = args.api.sampling(args.model.as_ref())?;
            let (engine, tokenizer) = timing::engine(&args, &cluster).await?;
            (engine, args.api.adjust(tokenizer)?)
        }
        _ => real_engine(&mut args, &mut cluster, &mut api).await?,
    };
    let ranks = engine.config.ranks.len();
    engine.kv_events = kv_events.map(|it| kv_events::open(&it, address, ranks)).transpose()?;
    let name = args.served_model_name.first().unwrap_or(&args.model);
    api.other_names = args.served_model_name.iter().skip(1).cloned().collect();
    let server = Server::new(name.clone(), engine, tokenizer, api)?;
    if let Some(recording) = recording {
        server.record(recording);
    }

    let (listener, stop) = (listen().await?, signals::stop()?);
    announce(name, listener.local_addr()?, cluster.peers.api_key.is_some());
    server.serve(listener, Box::pin(stop)).await?;
    // Returning would shut the runtime down under the threads that talk to peers.
    signals::exit(0)
}

async fn real_engine(
    args: &mut Args,
    cluster: &mut ClusterOptions,
    api: &mut ApiOptions,
) -> Result<(Engine, Tokenizer)> {
    let gpu_share = args.layout.gpu_memory_utilization.take();
    ensure!(
        gpu_share.is_none_or(|share| share > 0.0 && share <= 1.0),
        "--gpu-memory-utilization must be above 0 and at most 1"
    );
    ensure!(
        args.layout == LayoutArgs::default(),
        "--hardware, --tp and their like describe a modelled machine, and need --backend timing"
    );
    let needs = Need::of_strategy(cluster.strategy, args.cluster.prefill_workers.is_some());
    Need::warnings(needs).iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut options = args.engine.options()?;
    options.gpu_memory_utilization = gpu_share;
    options.max_queued = args.max_queued_requests;
    let folder = args.engine.locate(&args.model, args.tokenizer.is_none()).await?;
    terrace_spec::ModelSpec::from_folder(&folder, terrace_spec::Purpose::Serve)?;
    let tokenizer =
        other_tokenizer(args).await?.map_or_else(|| args.engine.tokenizer(&folder), Ok)?;
    let tokenizer = args.api.adjust(tokenizer)?;
    api.sampling = args.api.sampling(&folder)?;
    cluster.speculative_config = args.speculative_config.take();
    if let Some(config) = &mut cluster.speculative_config {
        draft_model::locate(config, &args.engine, (&folder, args.tokenizer.is_none())).await?;
    }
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

/// Lets as many connections wait to be accepted as the system allows. Of a burst of more than the usual 128,
/// the rest would try again a second later.
fn deepen_backlog(listener: TcpListener) -> std::io::Result<TcpListener> {
    // SAFETY: the socket is open, and listening again only changes its backlog.
    #[cfg(unix)]
    if unsafe { libc::listen(std::os::fd::AsRawFd::as_raw_fd(&listener), i32::MAX) } != 0 {
        return Err(std::io::Error::last_os_error());
    }
    Ok(listener)
}
