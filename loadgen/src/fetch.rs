//! Downloads a public trace, and keeps it only if its checksum is the known one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};
use terrace_traces::Replacement;
use terrace_traces::catalog::PublicTrace;

use crate::client::root_cause;

/// How long the server may stay silent.
const PATIENCE: Duration = Duration::from_secs(30);

/// Why a trace was not fetched. In each case the destination is as it was.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The download failed.
    #[error("cannot download {url}: {cause}")]
    Download {
        /// The address that was tried.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// What came is not the trace.
    #[error("{url} is not the expected file: {difference}; nothing was saved")]
    Mismatch {
        /// The address that was tried.
        url: String,
        /// How it differs.
        difference: String,
    },
    /// Another file is in the way.
    #[error("{} exists and is another file; remove it or choose another --output", .0.display())]
    Occupied(PathBuf),
    /// The destination could not be read or written.
    #[error("cannot write {}: {cause}", path.display())]
    Io {
        /// The destination.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
}

/// How a trace came to be at its destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fetched {
    /// It was downloaded.
    Downloaded,
    /// It was there, with the right checksum.
    AlreadyThere,
}

/// Saves `trace` as `path`, from its makers or from the folder at the URL `mirror`. `progress` is
/// told the number of bytes so far.
pub async fn fetch(
    trace: &PublicTrace,
    mirror: Option<&str>,
    path: &Path,
    mut progress: impl FnMut(u64),
) -> Result<Fetched, FetchError> {
    let io_error = |cause| FetchError::Io { path: path.to_owned(), cause };
    if path.is_file() {
        let is_the_trace = checksum_of(path).map_err(io_error)? == trace.sha256;
        return is_the_trace
            .then_some(Fetched::AlreadyThere)
            .ok_or(FetchError::Occupied(path.into()));
    }
    let url = match mirror {
        Some(folder) => format!("{}/{}", folder.trim_end_matches('/'), trace.file_name()),
        None => trace.url.clone(),
    };
    let failed = |error: reqwest::Error| FetchError::Download {
        url: url.clone(),
        cause: root_cause(&error.without_url()),
    };
    let mismatch = |difference| FetchError::Mismatch { url: url.clone(), difference };

    let mut file = Replacement::create(path).map_err(io_error)?;
    let client =
        reqwest::Client::builder().connect_timeout(PATIENCE).read_timeout(PATIENCE).build();
    let response = client.map_err(failed)?.get(&url).send().await;
    let mut response = response.and_then(reqwest::Response::error_for_status).map_err(failed)?;
    let (mut hasher, mut received) = (Sha256::new(), 0);
    while let Some(bytes) = response.chunk().await.map_err(failed)? {
        received += bytes.len() as u64;
        if received > trace.bytes {
            return Err(mismatch(format!("it is longer than {} bytes", trace.bytes)));
        }
        hasher.update(&bytes);
        file.write_all(&bytes).map_err(io_error)?;
        progress(received);
    }
    let checksum = hex(hasher);
    if checksum != trace.sha256 {
        return Err(mismatch(format!("its SHA-256 checksum is {checksum}, not {}", trace.sha256)));
    }
    file.commit().map_err(io_error)?;
    Ok(Fetched::Downloaded)
}

fn checksum_of(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher) = (File::open(path)?, Sha256::new());
    let mut buffer = vec![0; 1 << 16];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(hex(hasher))
}

fn hex(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
