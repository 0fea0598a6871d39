//! The ROUTER socket's side of one connection that asks for past batches.

use std::io;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::publisher::Publisher;
use super::zmtp::{Connection, Incoming};

/// A silent peer may be gone. One that is not connects again by itself.
const MAX_IDLE: Duration = Duration::from_secs(600);
/// In place of a sequence number, after the last batch.
const END: [u8; 8] = [0xff; 8];

/// Answers each `["", first sequence number]`, until the connection fails.
pub(super) async fn serve(publisher: &Publisher, rank: usize, stream: TcpStream) -> io::Result<()> {
    let mut connection = Connection::open(stream, "ROUTER").await?;
    loop {
        let frames = match timeout(MAX_IDLE, connection.receive()).await?? {
            Incoming::Message(frames) => frames,
            Incoming::Command(command) => {
                connection.answer(&command).await?;
                continue;
            }
        };
        let [_, first] = &frames[..] else { continue };
        let Ok(first) = first[..].try_into().map(u64::from_be_bytes) else { continue };
        let (kept, topic) = (publisher.replay_range(rank), publisher.topic.as_bytes());
        for sequence in first.max(kept.start)..kept.end {
            // A slow reader finds a gap where batches have left the history meanwhile.
            if let Some(payload) = publisher.payload(rank, sequence) {
                connection.send(&[b"", topic, &sequence.to_be_bytes(), &payload]).await?;
            }
        }
        connection.send(&[b"", b"", &END, b""]).await?;
    }
}
