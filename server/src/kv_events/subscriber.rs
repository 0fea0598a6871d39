//! The PUB socket's side of one subscriber's connection.

use std::io;

use tokio::net::TcpStream;

use super::publisher::Publisher;
use super::zmtp::{Connection, Incoming};

/// Sends each batch of a rank while the peer subscribes to the topic, until the connection fails.
pub(super) async fn serve(publisher: &Publisher, rank: usize, stream: TcpStream) -> io::Result<()> {
    let (peer, topic) = (stream.peer_addr()?, publisher.topic.as_bytes());
    let mut connection = Connection::open(stream, "PUB").await?;
    let (mut subscriptions, mut next) = (0_u64, None);
    loop {
        let incoming = tokio::select! {
            incoming = connection.receive() => incoming?,
            batch = publisher.batch(rank, next), if subscriptions > 0 => {
                connection.send(&[topic, &batch.sequence.to_be_bytes(), &batch.payload]).await?;
                next = Some(batch.sequence + 1);
                continue;
            }
        };
        match incoming {
            Incoming::Command(command) => connection.answer(&command).await?,
            Incoming::Message(frames) => match frames[0].split_first() {
                Some((1, prefix)) if topic.starts_with(prefix) => {
                    subscriptions += 1;
                    if subscriptions == 1 {
                        next = publisher.first(rank);
                        tracing::info!("{peer} subscribes to the KV events of worker {rank}");
                    }
                }
                Some((0, prefix)) if topic.starts_with(prefix) => {
                    subscriptions = subscriptions.saturating_sub(1);
                }
                _ => {}
            },
        }
    }
}
