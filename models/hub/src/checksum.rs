//! Whether a file has the content that the hub lists for it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use indicatif::ProgressBar;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::names::{Etag, is_hex};

/// What the hub lists for a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Listing {
    pub(crate) etag: Etag,
    pub(crate) size: Option<u64>,
}

impl Listing {
    /// The hub's etag is the SHA-256 of a large file, and git's SHA-1 of a small one. A mirror's
    /// may be anything.
    pub(crate) fn has_hash(&self) -> bool {
        is_hex(self.etag.as_str(), 64) || is_hex(self.etag.as_str(), 40)
    }

    /// Reads the file at `path`, and says whether its size and hash are those listed.
    pub(crate) async fn matches(&self, path: &Path, bar: &ProgressBar) -> io::Result<bool> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        if self.size.is_some_and(|listed| listed != size) {
            return Ok(false);
        }
        if !self.has_hash() {
            return Ok(true);
        }
        let (etag, file) = (self.etag.clone(), bar.wrap_read(file));
        tokio::task::spawn_blocking(move || hashes_to(file, size, etag.as_str())).await?
    }
}

fn hashes_to(file: impl Read, size: u64, hash: &str) -> io::Result<bool> {
    if is_hex(hash, 64) {
        return is_among(file, [Sha256::new()], hash);
    }
    // A store that is not git can only tag a file with the SHA-1 of its bytes alone.
    is_among(file, [Sha1::new_with_prefix(format!("blob {size}\0")), Sha1::new()], hash)
}

fn is_among<D: Digest, const N: usize>(
    mut file: impl Read,
    mut hashers: [D; N],
    hash: &str,
) -> io::Result<bool> {
    let mut buffer = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut buffer)? {
        hashers.iter_mut().for_each(|hasher| hasher.update(&buffer[..read]));
    }
    let hex = |hasher: D| hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(hashers.map(hex).iter().any(|found: &String| found == hash))
}

#[cfg(test)]
mod tests {
    use super::hashes_to;

    #[test]
    fn hashes_are_those_of_git_and_of_coreutils() {
        for hash in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
        ] {
            assert!(hashes_to(&b"hello\n"[..], 6, hash).unwrap(), "{hash}");
            assert!(!hashes_to(&b"hallo\n"[..], 6, hash).unwrap(), "{hash}");
        }
    }
}
