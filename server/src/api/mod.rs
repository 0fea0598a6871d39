//! The HTTP server and its routes.

mod app;
mod body;
mod body_budget;
mod cache;
mod chat;
mod choice;
mod compile;
mod compiler;
mod completions;
mod error;
mod fields;
mod gate;
mod generation;
mod handoff;
mod keys;
mod lanes;
mod listen;
mod messages;
mod options;
mod params;
mod pieces;
mod prompt;
mod reply;
mod request;
mod sampling;
mod sampling_defaults;
mod status;
mod structured_output;
mod surrogates;
mod tokens;
mod tools;
mod unsupported;
mod write_timeout;

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Router, middleware};
use tokio::net::TcpListener;

use self::app::App;
use self::body_budget::Budget;
pub use self::body_budget::MAX_BODY_BYTES;
use self::compiler::Compiler;
use self::error::ApiError;
pub use self::keys::ApiKeys;
pub use self::options::ApiOptions;
pub use self::sampling_defaults::SamplingDefaults;
use crate::chat::ChatFormat;
use crate::grammar::Grammars;
use crate::metrics::Metrics;
use crate::peer;
use crate::worker::Worker;
use crate::{Engine, Recording, Tokenizer};

/// A running engine behind the OpenAI API.
pub struct Server(Arc<App>);

impl Server {
    /// Starts the engine's threads. Clients ask for the model by `name`.
    pub fn new(
        name: String,
        engine: Engine,
        mut tokenizer: Tokenizer,
        options: ApiOptions,
    ) -> io::Result<Self> {
        let Engine { namespace, vocab, .. } = engine;
        let (limits, max_requests) = (engine.config.limits(), engine.config.max_requests());
        let (mut eos_tokens, network) = (engine.eos_tokens.clone(), engine.network.clone());
        let chat =
            ChatFormat::detect(&mut tokenizer, options.call_format, options.reasoning_format);
        let markers = chat.calls.stop_markers().iter().filter_map(|marker| tokenizer.token(marker));
        eos_tokens
            .extend(markers.chain(tokenizer.eos_token()).filter(|&token| (token as usize) < vocab));
        tracing::info!("{chat}");
        let tokenizer = Arc::new(tokenizer);
        let metrics = Arc::new(Metrics::new(&name, &limits, engine.block_bytes));
        let worker = Worker::spawn(engine, Arc::clone(&metrics))?;
        Ok(Self(Arc::new(App {
            model: name,
            options,
            started: jiff::Timestamp::now().as_second(),
            grammars: Grammars::new(tokenizer.clone(), vocab, &eos_tokens),
            tokenizer,
            chat,
            limits,
            max_choices: max_requests.min(app::MAX_CHOICES),
            namespace,
            vocab,
            eos_tokens,
            worker,
            metrics,
            recording: OnceLock::new(),
            network,
            on_loopback: OnceLock::new(),
            bodies: Budget::default(),
            compiler: Compiler::default(),
            draining: AtomicBool::new(false),
        })))
    }

    /// Adds each request to `recording` as it ends. A server keeps the first one that it is given.
    pub fn record(&self, recording: Recording) {
        self.0.recording.get_or_init(|| recording);
    }

    /// Answers requests until `stop`. It then refuses new ones, and returns when those in progress
    /// have ended or [`ApiOptions::shutdown_timeout`] has passed.
    pub async fn serve(
        self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let address = listener.local_addr()?;
        self.0.on_loopback.get_or_init(|| address.ip().is_loopback());
        listen::serve(self.0.clone(), router(self.0), listener, stop).await;
        Ok(())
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
        .layer(middleware::from_fn_with_state(app.clone(), gate::pass))
        .with_state(app)
}
