//! The peers of a process, as the user gives them.

use std::net::IpAddr;

use reqwest::Url;
use terrace_scheduler::Role;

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
}

impl std::fmt::Debug for PeerOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("PeerOptions");
        fields.field("role", &self.role).field("urls", &self.urls).finish_non_exhaustive()
    }
}

impl PeerOptions {
    /// Checks that each peer is an HTTP server that may be trusted with prompts.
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
        Ok(())
    }
}
