//! `--kv-events-config`, and the flags that it does not go with.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use terrace_server::{ApiOptions, KvEventSockets, KvEventsConfig};

/// The config if it asks for events. A port that is taken should not cost a load to find out.
pub(super) fn check(
    config: Option<KvEventsConfig>,
    api: &ApiOptions,
    server: SocketAddr,
) -> Result<Option<KvEventsConfig>> {
    let Some(config) = config else { return Ok(None) };
    if !config.is_enabled() {
        tracing::warn!(
            r#"no KV events are published without "enable_kv_cache_events": true, or with "publisher": "null""#
        );
        return Ok(None);
    }
    ensure!(
        api.prefix_caching,
        "KV events tell of cached prefixes: leave out --kv-events-config, or --no-enable-prefix-caching"
    );
    ensure!(
        !api.keys.are_isolated(),
        "each API key has a private cache, and KV events would show its prompts to anyone who subscribes: leave out --kv-events-config, or pass --share-cache-across-keys"
    );
    open(&config, server, 1)?;
    Ok(Some(config))
}

pub(super) fn open(
    config: &KvEventsConfig,
    server: SocketAddr,
    ranks: usize,
) -> Result<KvEventSockets> {
    KvEventSockets::open(config, server.ip(), ranks).context("--kv-events-config")
}
