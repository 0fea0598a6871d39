//! Whose blocks are whose, so that they can be deleted without knowing their prompts.

use rustc_hash::FxHashSet;

use crate::BlockHash;

/// Short tags of the API key and the `cache_salt` that a block was computed under.
///
/// The default is a block of no key's own whose salt is not known, as in an old disk cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// 0 if the key has no cache of its own.
    pub tenant: u32,
    /// Never 0 if it is known.
    pub salt: u32,
}

/// The blocks to delete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// Those of [these rows](Self::rows), in every cache group.
    Rows(FxHashSet<[u8; 24]>),
    /// Those of one tenant that have, or may have, this salt.
    Salt(Owner),
    /// Those of one tenant.
    Tenant(u32),
}

impl Selection {
    /// The blocks of a prompt with these hashes.
    pub fn rows(rows: &[BlockHash]) -> Self {
        Self::Rows(rows.iter().map(BlockHash::row).collect())
    }

    /// Whether it has a block.
    pub fn contains(&self, hash: &BlockHash, owner: Owner) -> bool {
        match self {
            Self::Rows(rows) => rows.contains(&hash.row()),
            Self::Salt(it) => it.tenant == owner.tenant && [0, it.salt].contains(&owner.salt),
            Self::Tenant(tenant) => *tenant == owner.tenant,
        }
    }
}
