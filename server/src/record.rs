//! Writes the traffic that a server takes as a trace, which holds no text and no tokens.

use std::io;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Instant;

use terrace_scheduler::TokenId;
use terrace_traces::record::Recorder;

/// A trace that a [`Server`](crate::Server) adds its requests to.
pub struct Recording {
    recorder: Recorder,
    path: PathBuf,
}

impl Recording {
    /// Claims `path`, which must be new or empty, for prompts in blocks of `block_size` tokens.
    pub fn create(path: &Path, block_size: usize) -> io::Result<Self> {
        let block_size = u32::try_from(block_size).ok().and_then(NonZeroU32::new);
        let block_size = block_size.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { recorder: Recorder::create(path, block_size)?, path: path.to_owned() })
    }

    /// Adds a line for each of the answers to one prompt, given their lengths and whether they
    /// called a tool. A full disk ends the recording and not the service.
    pub(crate) fn add(
        &self,
        arrived: Instant,
        prompt: &[TokenId],
        cache_salt: Option<&str>,
        answers: impl Iterator<Item = (usize, bool)>,
    ) {
        let arrival = self.recorder.arrive(arrived, prompt, cache_salt);
        for (tokens, calls_tool) in answers {
            if let Err(error) = self.recorder.finish(&arrival, tokens as u32, calls_tool) {
                tracing::error!("recording to {} has stopped: {error}", self.path.display());
            }
        }
    }
}
