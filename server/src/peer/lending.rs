//! Divides the memory that this process lends among those who ask for it.

use std::num::NonZeroU64;
use std::sync::Mutex;

use terrace_kvcache::BlockId;

use super::lock::lock;
use super::wire::Grant;

/// Equal shares. A borrower keeps the books of its share, and nothing in this process reads it.
pub(super) struct Lending {
    share_blocks: u32,
    /// The key of each share's borrower. It is locked while the share's memory is in use.
    shares: Vec<Mutex<Option<NonZeroU64>>>,
}

impl Lending {
    pub(super) fn new(blocks: u32, shares: u32) -> Self {
        let shares = shares.min(blocks);
        let share_blocks = blocks.checked_div(shares).unwrap_or(0);
        Self { share_blocks, shares: (0..shares).map(|_| Mutex::default()).collect() }
    }

    pub(super) fn shares(&self) -> usize {
        self.shares.len()
    }

    /// A share that no one has, or a grant of nothing.
    pub(super) fn grant(&self) -> Grant {
        let free = self.shares.iter().map(lock).find(|share| share.is_none());
        free.map_or(Grant::default(), |mut share| Grant {
            key: share.insert(rand::random()).get(),
            blocks: self.share_blocks,
        })
    }

    pub(super) fn take_back(&self, grant: Grant) {
        for mut share in self.shares.iter().map(lock) {
            share.take_if(|key| key.get() == grant.key);
        }
    }

    /// Calls `access` with the lent blocks that `ids` of a share stand for, and has them to itself.
    pub(super) fn with_blocks(
        &self,
        grant: Grant,
        ids: &[u32],
        access: impl FnOnce(&[BlockId]) -> std::io::Result<()>,
    ) -> Result<(), String> {
        let mut shares = (0..).zip(self.shares.iter().map(lock));
        let found = shares.find(|(_, key)| key.is_some_and(|key| key.get() == grant.key));
        let (index, _locked) = found.ok_or("that grant has ended")?;
        let size = self.share_blocks;
        let ids = ids.iter().map(|&id| (id < size).then(|| BlockId(index * size + id)));
        let ids: Vec<_> = ids.collect::<Option<_>>().ok_or("a block is outside the grant")?;
        access(&ids).map_err(|error| error.to_string())
    }
}
