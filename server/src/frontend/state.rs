//! What all requests to one model share.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use terrace_kvcache::Namespace;
use terrace_scheduler::{Limits, TokenId};

use super::compiler::Compiler;
use super::error::RequestError;
use super::retention::RetainedPrompts;
use crate::chat::ChatFormat;
use crate::grammar::Grammars;
use crate::metrics::Metrics;
use crate::peer::Network;
use crate::worker::Worker;
use crate::{CallFormat, Engine, GrammarTrial, ReasoningFormat, Recording, Tokenizer};

/// The most choices of one request: its prompts times `n`.
pub(super) const MAX_CHOICES: usize = 1024;

/// Those of the [`ApiOptions`](crate::ApiOptions) that are not about HTTP.
pub(crate) struct FrontendOptions {
    pub(crate) call_format: Option<CallFormat>,
    pub(crate) reasoning_format: Option<ReasoningFormat>,
    pub(crate) template_variables: Map<String, Value>,
    pub(crate) grammar_trial: Option<GrammarTrial>,
    pub(crate) prefix_caching: bool,
    /// Whether each API key has a cache namespace of its own.
    pub(crate) isolates_keys: bool,
}

pub(crate) struct Frontend {
    pub(super) options: FrontendOptions,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(super) chat: ChatFormat,
    pub(super) grammars: Grammars,
    pub(super) compiler: Compiler,
    pub(crate) limits: Limits,
    /// The most choices of one request.
    pub(crate) max_choices: usize,
    pub(crate) namespace: Namespace,
    pub(super) vocab: usize,
    pub(crate) eos_tokens: Vec<TokenId>,
    pub(crate) worker: Worker,
    /// `None` without a host pool, as pins would then take room from running requests.
    pub(super) retained: Option<Arc<RetainedPrompts>>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) recording: OnceLock<Recording>,
    pub(super) network: Option<Arc<Network>>,
    pub(crate) on_loopback: OnceLock<bool>,
    pub(crate) draining: AtomicBool,
}

impl Frontend {
    /// Starts the engine's threads. `name` labels its metrics.
    pub(crate) fn new(
        name: &str,
        engine: Engine,
        mut tokenizer: Tokenizer,
        options: FrontendOptions,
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
        let metrics = Arc::new(Metrics::new(name, &engine.config, engine.block_bytes));
        let has_host_pool = engine.config.ranks.iter().all(|rank| rank.tiers.host_blocks > 0);
        let worker = Worker::spawn(engine, Arc::clone(&metrics))?;
        Ok(Self {
            options,
            grammars: Grammars::new(tokenizer.clone(), vocab, &eos_tokens),
            compiler: Compiler::default(),
            tokenizer,
            chat,
            limits,
            max_choices: max_requests.min(MAX_CHOICES),
            namespace,
            vocab,
            eos_tokens,
            retained: has_host_pool.then(|| Arc::new(RetainedPrompts::new(worker.core.clone()))),
            worker,
            metrics,
            recording: OnceLock::new(),
            network,
            on_loopback: OnceLock::new(),
            draining: AtomicBool::new(false),
        })
    }

    /// Why it takes no requests.
    pub(crate) fn unavailable(&self) -> RequestError {
        match self.draining.load(Ordering::Relaxed) {
            true => RequestError::shutting_down(),
            false => RequestError::worker_stopped(),
        }
    }
}
