//! The fields by which a client asks to have its prompt kept: Anthropic's `cache_control`, and
//! OpenAI's `prompt_cache_retention`.

use std::time::Duration;

use serde_json::Value;
use terrace_kvcache::Quota;

use super::app::App;
use super::fields::Fields;
use crate::frontend::Retention;

/// `messages` is a list of messages, each with a list of blocks.
const BLOCK_LEVELS: usize = 2;

/// The longest time that the body asks for. It must still have its messages and tools.
pub(super) fn asked(app: &App, fields: &Fields) -> Option<Retention> {
    let day = (fields.peek("prompt_cache_retention") == "24h").then_some(Duration::from_hours(24));
    let marked =
        ["system", "tools", "messages"].map(|name| in_list(fields.peek(name), BLOCK_LEVELS));
    let ttl = marked.into_iter().chain([day, ttl(fields.peek("cache_control"))]).max()??;
    Some(Retention { ttl, quota: quota(app, fields) })
}

/// The share of pins that the sender has.
pub(super) fn quota(app: &App, fields: &Fields) -> Quota {
    Quota { tenant: fields.tenant.tag(), tenants: app.options.keys.tenants() }
}

fn in_list(list: &Value, levels: usize) -> Option<Duration> {
    let inner = levels.checked_sub(1)?;
    let one = |item: &Value| ttl(&item["cache_control"]).max(in_list(&item["content"], inner));
    list.as_array()?.iter().filter_map(one).max()
}

fn ttl(control: &Value) -> Option<Duration> {
    control.is_object().then(|| Duration::from_mins(if control["ttl"] == "1h" { 60 } else { 5 }))
}
