//! Other processes: which they are, how they are reached, and how they are served.
//!
//! A worker connects only to the peers that it was configured with, and never to an address from a
//! request. Anyone may connect to it, and must then prove the shared secret.

mod finder;
mod identity;
mod lending;
mod link;
mod lock;
mod network;
mod nixl;
mod options;
mod serve;
mod session;
mod watch;
mod wire;

pub(crate) use self::finder::Finder;
pub(crate) use self::identity::Identity;
pub(crate) use self::link::Pulled;
pub(crate) use self::network::Network;
pub use self::options::{Connector, PeerOptions};
pub(crate) use self::session::Session;
pub(crate) use self::watch::Watcher;
pub(crate) use self::wire::{PATIENCE, PROTOCOL, ROUTE};
