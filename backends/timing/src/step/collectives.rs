//! The time of a collective: within a domain from its kernel, and beyond one from the network.

use crate::links::Wiring;
use crate::profile::{Cost, KernelSet, KernelWork, Op, Precision};
use crate::work::{Device, ExpertLayer};
use crate::{Part, Parts, Profile, TimingError};

/// Reducing in the switch gains nothing in groups up to this size.
const SHARP_FROM: f64 = 4.0;

#[derive(Clone, Debug)]
pub(super) struct Collectives {
    device: Device,
    all_gather: KernelSet,
    /// Where one of these was not measured, it is built from all-gathers.
    all_reduce: Option<KernelSet>,
    dispatch: Option<KernelSet>,
    combine: Option<KernelSet>,
    /// The devices of one domain.
    domain: usize,
    sharp_gain: f64,
    /// A device's rate to another domain, and the latency.
    network: (f64, f64),
}

impl Collectives {
    pub(super) fn new(profile: &Profile, wiring: Wiring) -> Result<Self, TimingError> {
        let choice = |op| profile.choice(op, Precision::Bf16, false);
        let (rate, latency) = wiring.network_of(profile)?;
        let gain = profile.fabric.sharp_gain.as_ref().filter(|_| wiring.sharp);
        Ok(Self {
            device: Device::of(profile),
            all_gather: profile.needed(Op::AllGather, Precision::Bf16, false)?,
            all_reduce: choice(Op::AllReduce),
            dispatch: choice(Op::Dispatch),
            combine: choice(Op::Combine),
            domain: profile.fabric.chips.count() * profile.devices_per_chip(),
            sharp_gain: gain.map_or(1.0, |gain| gain.value.max(1.0)),
            network: (rate / profile.devices_per_chip() as f64, latency),
        })
    }

    pub(super) fn all_reduce(&self, devices: usize, bytes: f64) -> Parts {
        let Some(kernel) = self.all_reduce.as_ref().filter(|_| devices > 1) else {
            return self.all_gather(devices, bytes) * 2.0;
        };
        let near = devices.min(self.domain);
        let scale = (near as f64 / SHARP_FROM).ln() / (self.domain as f64 / SHARP_FROM).ln();
        let gain = if scale > 0.0 { 1.0 + (self.sharp_gain - 1.0) * scale } else { 1.0 };
        let mut parts = split(kernel.cost(&self.device.all_reduce(near, bytes))) * gain.recip();
        parts += self.across(devices, bytes / self.domain as f64) * 2.0;
        parts
    }

    pub(super) fn all_gather(&self, devices: usize, bytes: f64) -> Parts {
        if devices == 1 {
            return Parts::default();
        }
        let near = self.device.all_gather(devices.min(self.domain), bytes);
        let mut parts = split(self.all_gather.cost(&near));
        parts += self.across(devices, bytes / self.domain as f64);
        parts
    }

    /// Sends each device's `tokens` to their experts in `width` bytes a number, and back in two.
    pub(super) fn to_experts_and_back(
        &self,
        layer: &ExpertLayer,
        tokens: f64,
        width: f64,
    ) -> Parts {
        let mut parts = Parts::default();
        for (kernel, width) in [(&self.dispatch, width), (&self.combine, 2.0)] {
            let work = self.device.all_to_all(layer, tokens, width * layer.hidden);
            let bytes = tokens * width * layer.hidden * layer.destinations();
            parts += split(match kernel {
                Some(kernel) => kernel.cost(&work),
                None => self.all_gather.cost(&KernelWork { size: bytes / 1024.0, ..work }),
            });
            // A token crosses to another domain once, and fans out there.
            let domains = layer.ep / self.domain as f64;
            parts += self.across(
                layer.ep as usize,
                tokens * width * layer.hidden * domains.min(layer.active),
            );
        }
        parts
    }

    /// What the network adds when each of `devices` spreads `bytes` evenly over their domains.
    fn across(&self, devices: usize, bytes: f64) -> Parts {
        let mut parts = Parts::default();
        let domains = devices.div_ceil(self.domain) as f64;
        parts[Part::CollectiveLatency] = self.network.1 * domains.log2();
        parts[Part::CollectiveBytes] = bytes * (1.0 - domains.recip()) / self.network.0;
        parts
    }
}

fn split(cost: Cost) -> Parts {
    let mut parts = Parts::default();
    parts[Part::CollectiveLatency] = cost.fixed + cost.side;
    parts[Part::CollectiveBytes] = cost.memory;
    parts
}
