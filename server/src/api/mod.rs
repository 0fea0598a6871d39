//! The HTTP routes, and the state that they share.

mod body;
mod cache;
mod chat;
mod choice;
mod completions;
mod error;
mod generation;
mod handoff;
mod params;
mod prompt;
mod reply;
mod status;
mod tokens;

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use terrace_kvcache::Namespace;
use terrace_scheduler::{Limits, TokenId};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use self::body::MAX_BODY_BYTES;
use self::error::ApiError;
use crate::metrics::Metrics;
use crate::peer::{self, Network};
use crate::worker::Worker;
use crate::{Engine, Recording, Tokenizer};

/// How often histograms fold in their samples, which would pile up if nothing scraped them.
const METRICS_UPKEEP: Duration = Duration::from_secs(5);

struct App {
    model: String,
    started: i64,
    tokenizer: Tokenizer,
    limits: Limits,
    max_requests: usize,
    namespace: Namespace,
    vocab: usize,
    eos_tokens: Vec<TokenId>,
    worker: Worker,
    metrics: Arc<Metrics>,
    recording: OnceLock<Recording>,
    network: Option<Arc<Network>>,
    on_loopback: OnceLock<bool>,
    /// A permit for each byte of the large bodies that may be parsed at once.
    parsing: Arc<Semaphore>,
}

/// A running engine behind the OpenAI API.
pub struct Server(Arc<App>);

impl Server {
    /// Starts the engine's threads. Clients ask for the model by `name`.
    pub fn new(name: String, engine: Engine, tokenizer: Tokenizer) -> io::Result<Self> {
        let Engine { namespace, vocab, .. } = engine;
        let (limits, max_requests) = (engine.config.limits(), engine.config.max_requests());
        let (mut eos_tokens, network) = (engine.eos_tokens.clone(), engine.network.clone());
        eos_tokens.extend(tokenizer.eos_token().filter(|&token| (token as usize) < vocab));
        let metrics = Arc::new(Metrics::new(&name, &limits, engine.block_bytes));
        let worker = Worker::spawn(engine, Arc::clone(&metrics))?;
        let started = jiff::Timestamp::now().as_second();
        Ok(Self(Arc::new(App {
            model: name,
            started,
            tokenizer,
            limits,
            max_requests,
            namespace,
            vocab,
            eos_tokens,
            worker,
            metrics,
            recording: OnceLock::new(),
            network,
            on_loopback: OnceLock::new(),
            parsing: Arc::new(Semaphore::new(MAX_BODY_BYTES)),
        })))
    }

    /// Adds each request to `recording` as it ends. A server keeps the first one that it is given.
    pub fn record(&self, recording: Recording) {
        self.0.recording.get_or_init(|| recording);
    }

    /// Answers requests until the future is dropped.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let address = listener.local_addr()?;
        self.0.on_loopback.get_or_init(|| address.ip().is_loopback());
        let registry = self.0.metrics.registry.clone();
        let upkeep = async move {
            loop {
                tokio::time::sleep(METRICS_UPKEEP).await;
                registry.run_upkeep();
            }
        };
        // A token must not wait for the acknowledgement of the one before it.
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        tokio::select! {
            result = axum::serve(listener, router(self.0)) => result,
            never = upkeep => never,
        }
    }
}

fn router(app: Arc<App>) -> Router {
    let unknown = |status| {
        move |method: Method, uri: Uri| async move {
            ApiError::new(status, format!("there is no route {method} {}", uri.path()))
        }
    };
    Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/v1/kv/lookup", post(cache::lookup))
        .route("/v1/kv/prefetch", post(cache::prefetch))
        .route("/v1/kv/demote", post(cache::demote))
        .route(peer::ROUTE, get(handoff::connect))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(app)
}
