//! The parts of a machine. Rates are dense and in one direction.

use serde::{Deserialize, Serialize};

use super::Figure;

/// One accelerator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chip {
    /// The devices that software sees in it. They split its arithmetic and memory evenly.
    pub devices: Figure,
    /// Peak arithmetic in 16 bits.
    pub bf16_tflops: Figure,
    /// Peak arithmetic in 8 bits.
    pub fp8_tflops: Figure,
    /// Peak arithmetic in 4 bits, if it has any.
    pub fp4_tflops: Option<Figure>,
    /// The size of its memory.
    pub hbm_gb: Figure,
    /// The peak rate of that memory.
    pub hbm_gb_s: Figure,
    /// The share of the memory that weights, activations and the KV cache may take.
    pub usable_memory: Figure,
}

/// What it costs that programs are compiled ahead for fixed shapes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Padding {
    /// The sides of a matrix are padded to a multiple of this.
    pub matrix: Figure,
    /// The fewest tokens that a step is padded to.
    pub smallest_bucket: Figure,
    /// Buckets double up to this size, and are its multiples from there.
    pub bucket_step: Figure,
    /// The tokens of an expert are padded to a multiple of this.
    pub expert_capacity: Figure,
    /// The time to compile a bucket.
    pub compile_s: Figure,
}

/// The processor and memory beside the chips.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    /// The name of the link to a chip, such as `c2c` or `pcie`.
    pub link: String,
    /// The chips that share one.
    pub chips: Figure,
    /// Its memory.
    pub memory_gb: Figure,
    /// The rate of that memory, which its chips and both directions share.
    pub memory_gb_s: Figure,
    /// The rate into one chip.
    pub to_chip_gb_s: Figure,
    /// The rate out of one chip.
    pub from_chip_gb_s: Figure,
    /// The time before a copy's first byte.
    pub latency_us: Figure,
    /// The rate of its disks, which reads and writes share.
    pub disk_gb_s: Figure,
    /// The time before a disk's first byte.
    pub disk_latency_us: Figure,
}

/// How the chips of one domain are joined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fabric {
    /// The name of its links, such as `nvlink` or `ici`.
    pub link: String,
    /// The most chips that it joins.
    pub chips: Figure,
    /// A chip's peak rate, over all its links.
    pub peak_gb_s: Figure,
    /// The rate that a copy reaches, over all its links.
    pub copy_gb_s: Figure,
    /// The time of one hop.
    pub hop_us: Figure,
    /// How many times as fast an all-reduce over the whole domain is when the switch reduces.
    pub sharp_gain: Option<Figure>,
}

/// Makes the fabric a 3D torus of cubes, in place of a switch. Its remote copies only push.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Torus {
    /// The chips along a cube's edge.
    pub cube_side: Figure,
    /// What a hop through an optical switch adds.
    pub optical_hop_us: Figure,
    /// The rate between the devices of one chip.
    pub on_chip_gb_s: Figure,
}

/// The network between domains.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// A chip's rate over InfiniBand, if the machine can have it.
    pub infiniband_gb_s: Option<Figure>,
    /// The latency of InfiniBand.
    pub infiniband_us: Option<Figure>,
    /// A chip's rate over Ethernet.
    pub ethernet_gb_s: Figure,
    /// The latency of Ethernet.
    pub ethernet_us: Figure,
}

/// What the software of a transfer costs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transfers {
    /// The time to issue one contiguous copy.
    pub copy_us: Figure,
    /// The time for the two ends of a two-sided transfer to meet.
    pub two_sided_us: Figure,
    /// The share of both ends' arithmetic that a two-sided transfer takes while it runs.
    pub two_sided_share: Figure,
}
