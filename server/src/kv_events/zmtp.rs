//! ZeroMQ's wire protocol, ZMTP 3.0 (RFC 23), with no security mechanism.
//!
//! The `zeromq` crate queues 100,000 messages of any size for each slow peer, and allocates whatever
//! length a peer announces. This has no queue, and reads only short frames.

use std::io;
use std::time::Duration;

use futures::stream::{self, LocalBoxStream, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

/// The flags of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

const MAX_FRAME_BYTES: u64 = 4096;
const MAX_FRAMES: usize = 8;
/// How long a peer may take over the handshake, or over taking one message.
const PATIENCE: Duration = Duration::from_secs(30);

/// The name of the mechanism in a greeting, and its place there.
const NULL: [u8; 20] = *b"NULL\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
const MECHANISM: std::ops::Range<usize> = 12..32;

pub(super) enum Incoming {
    Message(Vec<Vec<u8>>),
    /// The length of its name, its name, and its data.
    Command(Vec<u8>),
}

pub(super) struct Connection {
    incoming: LocalBoxStream<'static, io::Result<Incoming>>,
    writer: BufWriter<OwnedWriteHalf>,
}

impl Connection {
    /// Shakes hands as a socket of this type. The peer checks that its own goes with it.
    pub(super) async fn open(stream: TcpStream, socket_type: &str) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let (reader, mut writer) = stream.into_split();
        let mut reader = BufReader::new(reader);
        timeout(PATIENCE, greet(&mut reader, &mut writer)).await??;
        let incoming = stream::unfold(reader, async |mut it| Some((read(&mut it).await, it)));
        let mut this = Self { incoming: incoming.boxed_local(), writer: BufWriter::new(writer) };
        let length = (socket_type.len() as u32).to_be_bytes();
        let ready = [b"\x05READY\x0bSocket-Type", &length[..], socket_type.as_bytes()].concat();
        this.write(COMMAND, &[&ready]).await?;
        match timeout(PATIENCE, this.receive()).await?? {
            Incoming::Command(command) if command.starts_with(b"\x05READY") => Ok(this),
            _ => Err(invalid("it did not say READY")),
        }
    }

    /// Nothing is lost if this is cancelled.
    pub(super) async fn receive(&mut self) -> io::Result<Incoming> {
        self.incoming.next().await.expect("the stream has no end")
    }

    pub(super) async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        self.write(0, frames).await
    }

    /// Answers a heartbeat, and ignores any other command.
    pub(super) async fn answer(&mut self, command: &[u8]) -> io::Result<()> {
        match command.strip_prefix(b"\x04PING") {
            Some([_, _, context @ ..]) => {
                self.write(COMMAND, &[&[b"\x04PONG", context].concat()]).await
            }
            _ => Ok(()),
        }
    }

    async fn write(&mut self, kind: u8, frames: &[&[u8]]) -> io::Result<()> {
        let all = async {
            for (index, frame) in frames.iter().enumerate() {
                let flags = kind | if index + 1 < frames.len() { MORE } else { 0 };
                match u8::try_from(frame.len()) {
                    Ok(length) => self.writer.write_all(&[flags, length]).await?,
                    Err(_) => {
                        self.writer.write_u8(flags | LONG).await?;
                        self.writer.write_u64(frame.len() as u64).await?;
                    }
                }
                self.writer.write_all(frame).await?;
            }
            self.writer.flush().await
        };
        timeout(PATIENCE, all).await?
    }
}

async fn greet(
    reader: &mut BufReader<OwnedReadHalf>,
    writer: &mut OwnedWriteHalf,
) -> io::Result<()> {
    let mut greeting = [0; 64];
    (greeting[0], greeting[9], greeting[10]) = (0xff, 0x7f, 3);
    greeting[MECHANISM].copy_from_slice(&NULL);
    writer.write_all(&greeting).await?;
    reader.read_exact(&mut greeting).await?;
    match greeting[0] == 0xff && greeting[10] >= 3 && greeting[MECHANISM] == NULL {
        true => Ok(()),
        false => Err(invalid("it does not speak ZMTP 3 with the NULL mechanism")),
    }
}

async fn read(reader: &mut BufReader<OwnedReadHalf>) -> io::Result<Incoming> {
    let mut frames = Vec::new();
    while frames.len() < MAX_FRAMES {
        let flags = reader.read_u8().await?;
        let length = match flags & LONG {
            0 => reader.read_u8().await?.into(),
            _ => reader.read_u64().await?,
        };
        if length > MAX_FRAME_BYTES {
            return Err(invalid("it sent too long a frame"));
        }
        let mut frame = vec![0; length as usize];
        reader.read_exact(&mut frame).await?;
        if flags & COMMAND != 0 {
            return Ok(Incoming::Command(frame));
        }
        frames.push(frame);
        if flags & MORE == 0 {
            return Ok(Incoming::Message(frames));
        }
    }
    Err(invalid("it sent too many frames"))
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
