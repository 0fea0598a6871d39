//! `--kv-events-config`, with the keys of vLLM's `KVEventsConfig`.

use std::str::FromStr;

use serde::Deserialize;

use super::endpoint::Endpoint;

/// A subscription to the topic must fit the frames that we read.
const MAX_TOPIC_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum PublisherKind {
    Null,
    Zmq,
}

/// Whether and where to publish KV events.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KvEventsConfig {
    enable_kv_cache_events: bool,
    publisher: Option<PublisherKind>,
    pub(super) endpoint: Endpoint,
    pub(super) replay_endpoint: Option<Endpoint>,
    /// How many batches can be replayed.
    pub(super) buffer_steps: u64,
    /// How many batches a subscriber may be behind; 0 sets no limit.
    pub(super) hwm: u64,
    /// vLLM's scheduler waits when this many batches are queued. Ours never has to.
    #[serde(rename = "max_queue_size")]
    _max_queue_size: u64,
    pub(super) topic: String,
}

impl Default for KvEventsConfig {
    fn default() -> Self {
        Self {
            enable_kv_cache_events: false,
            publisher: None,
            endpoint: Endpoint::DEFAULT,
            replay_endpoint: None,
            buffer_steps: 10_000,
            hwm: 100_000,
            _max_queue_size: 0,
            topic: String::new(),
        }
    }
}

impl FromStr for KvEventsConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.trim_start().starts_with('{') {
            return Err(r#"must be a JSON object, as in {"enable_kv_cache_events": true}"#.into());
        }
        let json: serde_json::Value = serde_json::from_str(text).map_err(|it| it.to_string())?;
        let config: Self = serde_path_to_error::deserialize(json).map_err(|it| it.to_string())?;
        match config.topic.len() {
            ..=MAX_TOPIC_BYTES => Ok(config),
            _ => Err(format!("topic: may have at most {MAX_TOPIC_BYTES} bytes")),
        }
    }
}

impl KvEventsConfig {
    /// Whether it asks for events.
    pub fn is_enabled(&self) -> bool {
        self.enable_kv_cache_events && self.publisher != Some(PublisherKind::Null)
    }
}
