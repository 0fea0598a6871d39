//! Records a server's traffic as a trace of lengths, times and salted block ids.
//!
//! The salt is random and never stored, so nobody can test a guessed prompt against the file.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::read::number::first_word;
use crate::write::{Header, Line, TurnKeys, json_line, seconds};

/// Ids keep 53 bits, so that tools which hold JSON numbers as doubles do not change them.
const ID_MASK: u64 = (1 << 53) - 1;

/// Appends one line for each request, with one write, so a crash cuts the last line at worst.
#[derive(Debug)]
pub struct Recorder {
    /// `None` once a write has failed: lines after a partial one could not be read.
    file: Mutex<Option<File>>,
    salt: [u8; 32],
    block_size: NonZeroU32,
    started: Instant,
}

/// What is kept of a request while its answer is being made.
#[derive(Debug, Clone)]
pub struct Arrival {
    at: Duration,
    input_tokens: u32,
    blocks: Vec<u64>,
}

impl Recorder {
    /// Starts a recording. It refuses a file that exists, which may be an earlier recording.
    pub fn create(path: &Path, block_size: NonZeroU32) -> io::Result<Self> {
        let recorder = Self {
            file: Mutex::new(Some(File::create_new(path)?)),
            salt: rand::random(),
            block_size,
            started: Instant::now(),
        };
        recorder.append(&Header::new(true, Some(block_size.get())))?;
        Ok(recorder)
    }

    /// Notes a prompt that arrived `at`. Prompts with different `cache_salt` share no block.
    pub fn arrive(&self, at: Instant, prompt: &[u32], cache_salt: Option<&str>) -> Arrival {
        let mut chain = blake3::keyed_hash(&self.salt, cache_salt.unwrap_or_default().as_bytes());
        let blocks = prompt.chunks(self.block_size.get() as usize).map(|block| {
            let bytes: Vec<u8> = block.iter().flat_map(|token| token.to_le_bytes()).collect();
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
    pub fn finish(&self, arrival: &Arrival, output_tokens: u32) -> io::Result<()> {
        self.append(&Line {
            arrival_s: Some(seconds(arrival.at)),
            input_tokens: arrival.input_tokens,
            output_tokens,
            turn: TurnKeys::default(),
            blocks: &arrival.blocks,
        })
    }

    fn append(&self, value: &impl serde::Serialize) -> io::Result<()> {
        let mut line = Vec::new();
        json_line(&mut line, value)?;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let written = file.as_mut().map_or(Ok(()), |file| file.write_all(&line));
        written.inspect_err(|_| *file = None)
    }
}
