//! What an operator can choose about the API.

use std::time::Duration;

use serde_json::{Map, Value};

use super::{ApiKeys, SamplingDefaults};
use crate::{CallFormat, GrammarTrial, ReasoningFormat};

/// How a [`Server`](crate::Server) treats its clients.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApiOptions {
    /// Who may use it.
    pub keys: ApiKeys,
    /// The origins of the web pages that may use it; `*` stands for all.
    pub allowed_origins: Vec<String>,
    /// Further names that clients may ask for the model by.
    pub other_names: Vec<String>,
    /// Whether a request may reuse the blocks of another.
    pub prefix_caching: bool,
    /// Decides the seeds of the requests that have none, which are otherwise random.
    pub seed: Option<u64>,
    /// Whether to log throughput, queue and hits while busy.
    pub log_stats: bool,
    /// How long a client may be idle, or take over sending a request, or leave an answer unread.
    pub client_timeout: Duration,
    /// How long requests in progress may go on once it is told to stop.
    pub shutdown_timeout: Duration,
    /// Further connections wait to be accepted.
    pub max_connections: usize,
    /// The memory for responses that a later request can go on from. With 0, none is stored.
    pub response_store_bytes: usize,
    /// For requests that leave them out.
    pub sampling: SamplingDefaults,
    /// How the model calls tools; `None` goes by its template.
    pub call_format: Option<CallFormat>,
    /// How it sets its reasoning apart; `None` goes by its template.
    pub reasoning_format: Option<ReasoningFormat>,
    /// Variables for the template, which a request's own replace.
    pub template_variables: Map<String, Value>,
    /// Bounds the time and memory of compiling a grammar. Without it, only its size is bounded.
    pub grammar_trial: Option<GrammarTrial>,
}

impl Default for ApiOptions {
    fn default() -> Self {
        Self {
            keys: ApiKeys::default(),
            allowed_origins: Vec::new(),
            other_names: Vec::new(),
            prefix_caching: true,
            seed: None,
            log_stats: true,
            client_timeout: Duration::from_secs(60),
            shutdown_timeout: Duration::from_secs(25),
            max_connections: 16_384,
            response_store_bytes: 256 << 20,
            sampling: SamplingDefaults::default(),
            call_format: None,
            reasoning_format: None,
            template_variables: Map::new(),
            grammar_trial: None,
        }
    }
}
