//! A buffer for text whose length a request decides.

use std::io::{self, Write};

/// Fails on the write that would take it past its limit.
pub(super) struct Capped {
    bytes: Vec<u8>,
    limit: usize,
    pub(super) overflowed: bool,
}

impl Capped {
    pub(super) fn new(limit: usize) -> Self {
        Self { bytes: Vec::new(), limit, overflowed: false }
    }

    pub(super) fn into_text(self) -> String {
        String::from_utf8(self.bytes).expect("only text was written")
    }
}

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.limit - self.bytes.len() {
            self.overflowed = true;
            return Err(io::Error::other(format!("the text has over {} bytes", self.limit)));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
