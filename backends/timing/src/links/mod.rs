//! Moves bytes between the memories of a cluster, on named links that transfers share.
//!
//! A [`Topology`] finds the [`Route`] between two [`Place`]s, and [`Traffic`] carries transfers
//! along routes in virtual time.

mod topology;
mod torus;
mod traffic;

use std::str::FromStr;

pub use topology::{Link, LinkId, Memory, Place, Route, Topology};
pub(crate) use torus::shape_of;
pub use traffic::{LinkUse, Traffic};

use crate::{Profile, TimingError};

/// The network between domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum NetworkKind {
    InfiniBand,
    Ethernet,
}

impl FromStr for NetworkKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "infiniband" => Ok(Self::InfiniBand),
            "ethernet" => Ok(Self::Ethernet),
            _ => Err("expected infiniband or ethernet".into()),
        }
    }
}

/// Who takes part in a transfer between two workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// One end reads or writes the other's memory while both compute, as NIXL and NVSHMEM do.
    #[default]
    OneSided,
    /// Both ends run a kernel, as NCCL's send and receive do.
    TwoSided,
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "one-sided" | "nixl" | "nvshmem" => Ok(Self::OneSided),
            "two-sided" | "nccl" => Ok(Self::TwoSided),
            _ => Err("expected one-sided (also nixl, nvshmem) or two-sided (also nccl)".into()),
        }
    }
}

/// The choices that a machine leaves open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wiring {
    /// Whether the switch reduces, where it can.
    pub sharp: bool,
    /// The network; InfiniBand where there is a choice.
    pub network: Option<NetworkKind>,
    /// How workers exchange blocks.
    pub transport: Transport,
}

impl Default for Wiring {
    fn default() -> Self {
        Self { sharp: true, network: None, transport: Transport::default() }
    }
}

impl Wiring {
    /// The kind of network on this machine.
    pub fn network_kind(self, profile: &Profile) -> NetworkKind {
        let best = profile.network.infiniband_gb_s.as_ref().map(|_| NetworkKind::InfiniBand);
        self.network.or(best).unwrap_or(NetworkKind::Ethernet)
    }

    /// A chip's bytes a second to another domain, and the latency.
    pub(crate) fn network_of(self, profile: &Profile) -> Result<(f64, f64), TimingError> {
        let network = &profile.network;
        let figures = match self.network_kind(profile) {
            NetworkKind::InfiniBand => {
                network.infiniband_gb_s.as_ref().zip(network.infiniband_us.as_ref())
            }
            NetworkKind::Ethernet => Some((&network.ethernet_gb_s, &network.ethernet_us)),
        };
        let (rate, latency) =
            figures.ok_or_else(|| TimingError(format!("{} has no InfiniBand", profile.name)))?;
        Ok((rate.giga(), latency.micro()))
    }
}
