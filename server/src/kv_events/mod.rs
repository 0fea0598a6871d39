//! Tells routers which prompts are cached, with vLLM's KV events.
//!
//! The scheduler's thread only passes the cache's journal and its requests' tokens to a [`Tap`]. A
//! thread of its own turns those into events and serves the sockets. It never waits for a subscriber:
//! each reads from one shared history, and one that has fallen out of it gets a snapshot.

mod catalog;
mod config;
mod endpoint;
mod event;
mod history;
mod publisher;
mod replay;
mod sockets;
mod subscriber;
mod tap;
#[cfg(test)]
mod tests;
mod update;
mod zmtp;

pub use self::config::KvEventsConfig;
pub use self::sockets::KvEventSockets;
pub(crate) use self::tap::Tap;
