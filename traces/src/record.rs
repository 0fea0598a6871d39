//! Records a server's traffic as a trace of lengths, times and salted block ids.
//!
//! The salt is random and never stored, so nobody can test a guessed prompt against the file.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::read::number::first_word;
use crate::write::{Header, Line, TOOL_CALLS, TurnKeys, json_line, seconds};

/// Ids keep 53 bits, so that tools which hold JSON numbers as doubles do not change them.
const ID_MASK: u64 = (1 << 53) - 1;

/// Appends one line for each request, with one write, so a crash cuts the last line at worst.
pub struct Recorder {
    /// `None` once a write has failed: lines after a partial one could not be read.
    sink: Mutex<Option<Sink>>,
    salt: [u8; 32],
    block_size: NonZeroU32,
    started: Instant,
}

struct Sink {
    file: File,
    /// Goes out with the first line, so a server that fails to start leaves a file that the next
    /// one accepts.
    header: Vec<u8>,
}

/// What is kept of a prompt.
#[derive(Debug, Clone)]
pub struct Arrival {
    at: Duration,
    input_tokens: u32,
    blocks: Vec<u64>,
}

impl Recorder {
    /// Starts a recording in a file that is new or empty, and that no other recorder has.
    pub fn create(path: &Path, block_size: NonZeroU32) -> io::Result<Self> {
        let taken = |reason| Err(io::Error::new(ErrorKind::AlreadyExists, reason));
        let file = File::options().append(true).create(true).open(path)?;
        // Where a file system has no locks, the check for content is the only one.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return taken("another server records to it");
        }
        if file.metadata()?.len() > 0 {
            return taken("the file is not empty; move it away or choose another name");
        }
        let mut header = Vec::new();
        json_line(&mut header, &Header::new(true, Some(block_size.get())))?;
        Ok(Self {
            sink: Mutex::new(Some(Sink { file, header })),
            salt: rand::random(),
            block_size,
            started: Instant::now(),
        })
    }

    /// Notes a prompt that arrived `at`. Prompts with different `cache_salt` share no block.
    pub fn arrive(&self, at: Instant, prompt: &[u32], cache_salt: Option<&str>) -> Arrival {
        let mut chain = blake3::keyed_hash(&self.salt, &[u8::from(cache_salt.is_some())]);
        chain = blake3::keyed_hash(chain.as_bytes(), cache_salt.unwrap_or_default().as_bytes());
        let mut bytes = Vec::new();
        let blocks = prompt.chunks(self.block_size.get() as usize).map(|block| {
            bytes.clear();
            bytes.extend(block.iter().flat_map(|token| token.to_le_bytes()));
            chain = blake3::keyed_hash(chain.as_bytes(), &bytes);
            first_word(chain) & ID_MASK
        });
        Arrival {
            at: at.saturating_duration_since(self.started),
            input_tokens: prompt.len() as u32,
            blocks: blocks.collect(),
        }
    }

    /// Writes a request whose answer has ended. The first error ends the recording, and later calls
    /// do nothing.
    pub fn finish(
        &self,
        arrival: &Arrival,
        output_tokens: u32,
        calls_tool: bool,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        let line = Line {
            arrival_s: Some(seconds(arrival.at)),
            input_tokens: arrival.input_tokens,
            output_tokens,
            finish_reason: calls_tool.then_some(TOOL_CALLS),
            turn: TurnKeys::default(),
            blocks: &arrival.blocks,
        };
        json_line(&mut bytes, &line)?;
        let mut sink = self.sink.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(Sink { file, header }) = &mut *sink else { return Ok(()) };
        bytes.splice(..0, header.drain(..));
        file.write_all(&bytes).inspect_err(|_| *sink = None)
    }
}
