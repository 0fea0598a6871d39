//! How one worker is spread over devices.

use std::fmt;

use terrace_spec::ModelSpec;

use crate::TimingError;

/// The most devices in one worker.
const MAX_DEVICES: usize = 1024;

/// A worker has `dp` ranks of `tp` devices. Its experts are split into `ep` groups over all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParallelLayout {
    /// The devices that split each matrix and the attention heads of one rank.
    pub tp: usize,
    /// The ranks, each with its own requests and KV cache.
    pub dp: usize,
    /// The groups of experts. The devices of one group split each of its experts.
    pub ep: usize,
}

impl ParallelLayout {
    /// Checks a layout against a model. Without `ep`, experts are split like any other matrix in a
    /// worker of one rank, and spread over all devices in a worker of several.
    pub fn new(
        model: &ModelSpec,
        tp: usize,
        dp: usize,
        ep: Option<usize>,
    ) -> Result<Self, TimingError> {
        let refuse = |cause: String| Err(TimingError(cause));
        let devices = tp.saturating_mul(dp);
        if !(1..=MAX_DEVICES).contains(&devices) {
            return refuse(format!(
                "tp {tp} times dp {dp} must be from 1 to {MAX_DEVICES} devices"
            ));
        }
        let mut heads = model.layers.iter().map(|layer| layer.mixer.heads());
        if let Some(heads) = heads.find(|heads| heads % tp != 0) {
            return refuse(format!("tp {tp} does not divide the model's {heads} attention heads"));
        }
        let experts = model.experts();
        let ep = ep.unwrap_or(if dp > 1 && experts.is_some() { devices } else { 1 });
        if !devices.is_multiple_of(ep) {
            return refuse(format!(
                "ep {ep} does not divide the worker's {devices} devices (tp {tp} times dp {dp})"
            ));
        }
        match experts {
            None if ep > 1 => refuse(format!("ep is {ep}, but the model has no experts")),
            Some(experts) if ep > experts => {
                refuse(format!("ep is {ep}, but the model has only {experts} experts"))
            }
            _ => Ok(Self { tp, dp, ep }),
        }
    }

    /// The devices of the worker.
    pub fn devices(self) -> usize {
        self.tp * self.dp
    }

    /// The devices that split one expert.
    pub fn expert_tp(self) -> usize {
        self.devices() / self.ep
    }

    /// Which kind of parallelism decides its kernels: `dp`, `ep` or `tp`.
    pub fn kind(self) -> &'static str {
        match self {
            Self { dp: 2.., .. } => "dp",
            Self { ep: 2.., .. } => "ep",
            _ => "tp",
        }
    }
}

impl fmt::Display for ParallelLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp {}", self.tp)?;
        let others = [("dp", self.dp), ("ep", self.ep)];
        others.iter().filter(|(_, n)| *n > 1).try_for_each(|(name, n)| write!(f, ", {name} {n}"))
    }
}
