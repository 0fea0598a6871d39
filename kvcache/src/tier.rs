//! The kinds of memory that hold blocks.

use std::ops::{Index, IndexMut};

/// A kind of memory. How far each is from the device is measured, not fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The memory that kernels read.
    Device,
    /// The main memory beside a device.
    Host,
    /// Device memory that other workers lend.
    Remote,
    /// A file.
    Disk,
}

impl Tier {
    /// Every tier.
    pub const ALL: [Self; 4] = [Self::Device, Self::Host, Self::Remote, Self::Disk];
    /// Every tier but the device.
    pub const LOWER: [Self; 3] = [Self::Host, Self::Remote, Self::Disk];

    /// Its name in flags, reports and metrics.
    pub fn name(self) -> &'static str {
        ["device", "host", "remote", "disk"][self as usize]
    }
}

/// A value for each tier, in the order of [`Tier::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerTier<T>(pub [T; 4]);

impl<T> PerTier<T> {
    /// The value that `value` gives for each tier.
    pub fn from_fn(value: impl FnMut(Tier) -> T) -> Self {
        Self(Tier::ALL.map(value))
    }
}

impl PerTier<usize> {
    /// The sum over the tiers.
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }
}

impl<T> Index<Tier> for PerTier<T> {
    type Output = T;

    fn index(&self, tier: Tier) -> &T {
        &self.0[tier as usize]
    }
}

impl<T> IndexMut<Tier> for PerTier<T> {
    fn index_mut(&mut self, tier: Tier) -> &mut T {
        &mut self.0[tier as usize]
    }
}
