//! Turns the bytes of a file into UTF-8 with `\n` line ends, whatever packed or encoded them.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::error::Problem;

/// The most bytes in one row or JSON record. It keeps a file without line ends out of memory.
pub(crate) const MAX_RECORD_BYTES: u64 = 256 << 20;

pub(crate) type Text<'a> = Box<dyn BufRead + 'a>;

/// Unpacks gzip and zstd, decodes UTF-16, drops a byte-order mark and unifies line ends.
pub(crate) fn text<'a>(bytes: impl Read + 'a) -> Result<Text<'a>, Problem> {
    let (magic, bytes) = peek(bytes, 4)?;
    let unpacked: Box<dyn Read + 'a> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
        // The second pattern is a skippable frame, which pzstd writes first.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::new(bytes)?)
        }
        _ => Box::new(bytes),
    };
    let (magic, unpacked) = peek(unpacked, 4)?;
    let missing_mark: &[u8] = match magic[..] {
        [b'P', b'K', 3, 4] => return Err(unsupported("a zip archive or a workbook")),
        [b'P', b'A', b'R', b'1'] => return Err(unsupported("a Parquet file")),
        [0xfd, b'7', b'z', b'X'] => return Err(unsupported("packed with xz")),
        [b'B', b'Z', b'h', b'1'..=b'9'] => return Err(unsupported("packed with bzip2")),
        [1..=0x7f, 0, 1..=0x7f, 0] => &[0xff, 0xfe],
        [0, 1..=0x7f, 0, 1..=0x7f] => &[0xfe, 0xff],
        _ => &[],
    };
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(missing_mark.chain(unpacked));
    Ok(Box::new(BufReader::with_capacity(1 << 16, LineEnds { inner: decoded, after_cr: false })))
}

fn unsupported(what: &str) -> Problem {
    Problem::Format(format!("this is {what}; save it as CSV or JSONL, plain or with gzip or zstd"))
}

/// A reader with the bytes that were taken from it put back in front.
type Rewound<R> = io::Chain<Cursor<Vec<u8>>, R>;

/// The first `count` bytes, and a reader that still starts with them.
pub(crate) fn peek<R: Read>(mut reader: R, count: u64) -> io::Result<(Vec<u8>, Rewound<R>)> {
    let mut head = Vec::new();
    reader.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(reader)))
}

/// Rewrites `\r\n` and a lone `\r` as `\n`, so that lines are counted in one way.
struct LineEnds<R> {
    inner: R,
    after_cr: bool,
}

impl<R: Read> Read for LineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.inner.read(buffer)?;
            if !self.after_cr && !buffer[..read].contains(&b'\r') {
                return Ok(read);
            }
            let mut kept = 0;
            for index in 0..read {
                let byte = buffer[index];
                if !(self.after_cr && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_cr = byte == b'\r';
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}
