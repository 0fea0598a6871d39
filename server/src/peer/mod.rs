//! Other processes: which they are, how they are reached, and how they are served.
//!
//! A worker connects only to the peers that it was configured with, and never to an address from a
//! request. Anyone may connect to it, and must then prove the shared secret.

mod finder;
mod identity;
mod lending;
mod lock;
mod network;
mod options;
mod serve;
mod session;
mod tcp;
mod transport;
mod watch;
mod wire;

pub(crate) use self::finder::Finder;
pub(crate) use self::identity::Identity;
pub(crate) use self::network::Network;
pub use self::options::PeerOptions;
pub(crate) use self::session::Session;
pub(crate) use self::transport::PATIENCE;
pub(crate) use self::watch::Watcher;
pub(crate) use self::wire::{PROTOCOL, ROUTE};
