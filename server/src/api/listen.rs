//! Accepts connections, gives up on those that stall, and drains them at the end.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::app::App;
use super::write_timeout::WriteTimeout;

/// The most that a connection buffers, of a request's head or of an answer.
const BUFFER_BYTES: usize = 64 << 10;
/// How often histograms fold in their samples, which would pile up if nothing scraped them.
const METRICS_UPKEEP: Duration = Duration::from_secs(5);
/// How often a busy server logs what it does.
const STATS_INTERVAL: Duration = Duration::from_secs(5);
/// How long requests that were cut off have to hear of it.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Serves until `stop`, and then until the requests in progress have ended.
pub(super) async fn serve(
    app: Arc<App>,
    router: Router,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) {
    // Each connection holds a receiver, so the sender knows when all have closed.
    let closing = watch::Sender::new(());
    let upkeep = async {
        loop {
            sleep(METRICS_UPKEEP).await;
            app.frontend.metrics.registry.run_upkeep();
        }
    };
    let end = async {
        stop.await;
        drain(&app, &closing).await;
    };
    // It listens while it drains, for `/health`, `/metrics` and peers.
    tokio::select! {
        () = accept(&app, router, listener, &closing) => {}
        () = upkeep => {}
        () = log_stats(&app), if app.options.log_stats => {}
        () = end => {}
    }
}

async fn log_stats(app: &App) {
    let (metrics, core) = (&app.frontend.metrics, &app.frontend.worker.core);
    loop {
        let start = Instant::now();
        sleep(STATS_INTERVAL).await;
        if let Some((stats, drafts)) = core.ask(|core| (core.stats(), *core.draft_stats())).await
            && let drafts = metrics.drafts.is_some().then_some(&drafts)
            && let Some(line) = metrics.activity.line(start.elapsed(), &stats, drafts)
        {
            tracing::info!("{line}");
        }
    }
}

async fn accept(
    app: &Arc<App>,
    router: Router,
    listener: TcpListener,
    closing: &watch::Sender<()>,
) {
    let room = Arc::new(Semaphore::new(app.options.max_connections));
    while let Ok(place) = room.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let closing =
                    (!app.frontend.draining.load(Ordering::Relaxed)).then(|| closing.subscribe());
                let (app, router) = (app.clone(), router.clone());
                tokio::spawn(async move {
                    app.frontend.metrics.connections.increment(1);
                    if let Err(error) = converse(&app, router, stream, closing).await {
                        tracing::debug!("a connection ended: {error}");
                    }
                    app.frontend.metrics.connections.decrement(1);
                    drop(place);
                });
            }
            Err(error) if is_the_clients(&error) => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

fn is_the_clients(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset)
}

/// `closing` is `None` for a connection that came too late to be waited for.
async fn converse(
    app: &App,
    router: Router,
    stream: TcpStream,
    closing: Option<watch::Receiver<()>>,
) -> hyper::Result<()> {
    // A token must not wait for the acknowledgement of the one before it.
    stream.set_nodelay(true).ok();
    let client_timeout = app.options.client_timeout;
    let mut builder = http1::Builder::new();
    // The time for a head starts when the answer before it ends, so it covers idleness too.
    builder.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(BUFFER_BYTES);
    let stream = TokioIo::new(WriteTimeout::new(
        stream,
        client_timeout,
        app.frontend.metrics.timed_out.clone(),
    ));
    let connection = builder.serve_connection(stream, TowerToHyperService::new(router));
    let mut connection = pin!(connection.with_upgrades());
    let Some(mut closing) = closing else { return connection.await };
    tokio::select! {
        result = connection.as_mut() => return result,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await
}

async fn drain(app: &App, closing: &watch::Sender<()>) {
    let limit = app.options.shutdown_timeout;
    tracing::info!("shutting down; requests in progress have {} seconds", limit.as_secs());
    app.frontend.draining.store(true, Ordering::Relaxed);
    closing.send_replace(());
    let settled = async {
        closing.closed().await;
        // Peers have yet to pull leased blocks, and the disk tier may be writing.
        while app.frontend.worker.core.ask(|core| core.leases() == 0 && core.is_idle()).await
            == Some(false)
        {
            sleep(Duration::from_millis(20)).await;
        }
    };
    if timeout(limit, settled).await.is_err() {
        tracing::warn!("the time to shut down is over; cutting off what is still in progress");
        app.frontend.worker.stop();
        timeout(LAST_WORDS, closing.closed()).await.ok();
    }
}
