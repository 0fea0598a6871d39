//! The peers of a process, as the user gives them.

use std::net::IpAddr;
use std::path::PathBuf;

use reqwest::Url;
use terrace_scheduler::Role;

use super::nixl::Library;

/// What carries blocks between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Connector {
    /// The peer protocol's own connection.
    #[default]
    Tcp,
    /// NVIDIA's NIXL over UCX, with the peers that have it too.
    Nixl,
}

impl std::str::FromStr for Connector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "tcp" => Ok(Self::Tcp),
            "nixl" => Ok(Self::Nixl),
            _ => Err("expected tcp or nixl"),
        }
    }
}

/// How a process works with others.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct PeerOptions {
    /// Whether it takes prefill requests, decode requests or both from a router.
    pub role: Role,
    /// The HTTP addresses of the servers that it may pull blocks from and borrow memory of.
    pub urls: Vec<Url>,
    /// Known to all of them. Without it, only loopback addresses can be used.
    pub secret: Option<String>,
    /// What to present to a peer that has API keys.
    pub api_key: Option<String>,
    /// What carries the blocks.
    pub connector: Connector,
    /// The folder with NIXL or its wheel, if that is not on the library path.
    pub nixl_dir: Option<PathBuf>,
}

impl std::fmt::Debug for PeerOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("PeerOptions");
        fields.field("role", &self.role).field("urls", &self.urls).finish_non_exhaustive()
    }
}

impl PeerOptions {
    /// Checks that each peer is an HTTP server that may be trusted with prompts, and that the
    /// connector is installed.
    pub fn check(&self) -> Result<(), String> {
        for url in &self.urls {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            let local = host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
            if !matches!(url.scheme(), "http" | "https") || url.path() != "/" {
                return Err(format!("--kv-peer {url} is not of the form http://HOST:PORT"));
            } else if !local && self.secret.is_none() {
                return Err(format!(
                    "--kv-peer {url} is not on loopback, so it needs a shared secret (--kv-secret-file or TERRACE_KV_SECRET)"
                ));
            }
        }
        if self.connector == Connector::Nixl {
            Library::load(self.nixl_dir.as_deref()).map_err(|error| error.to_string())?;
        }
        Ok(())
    }
}
