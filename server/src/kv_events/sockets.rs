//! Opens the sockets of each rank, and runs the thread that serves them.

use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use super::config::KvEventsConfig;
use super::endpoint::Endpoint;
use super::publisher::Publisher;
use super::tap::Tap;
use super::{replay, subscriber};

/// For each socket. Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// The pause after a failure to accept or to connect.
const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Service {
    Publish,
    Replay,
}

enum Socket {
    Listening(Service, std::net::TcpListener),
    /// To a subscriber that listens, as llm-d's does.
    Connecting(String, u16),
}

/// The open sockets for the KV events of an engine's ranks.
pub struct KvEventSockets {
    config: KvEventsConfig,
    ranks: usize,
    /// Each with its rank.
    sockets: Vec<(usize, Socket)>,
}

impl KvEventSockets {
    /// `server` is the address that the API listens on.
    pub fn open(config: &KvEventsConfig, server: IpAddr, ranks: usize) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for rank in 0..ranks {
            let address = |it: &Endpoint| it.of_rank(rank, server).map_err(io::Error::other);
            let (host, port) = address(&config.endpoint)?;
            let socket = match config.endpoint.is_subscriber() {
                true => Socket::Connecting(host, port),
                false => listen(Service::Publish, (host, port))?,
            };
            sockets.push((rank, socket));
            if let Some(endpoint) = &config.replay_endpoint {
                sockets.push((rank, listen(Service::Replay, address(endpoint)?)?));
            }
        }
        Ok(Self { config: config.clone(), ranks, sockets })
    }

    /// Starts the thread, which ends when the tap is dropped.
    pub(crate) fn spawn(self, block_size: usize) -> io::Result<Tap> {
        self.sockets.iter().try_for_each(|(rank, socket)| socket.log(*rank))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (sender, mut updates) = unbounded_channel();
        let work = move || {
            let publisher = Rc::new(Publisher::new(&self.config, block_size, self.ranks));
            LocalSet::new().block_on(&runtime, async {
                for (rank, socket) in self.sockets {
                    spawn_local(socket.serve(publisher.clone(), rank));
                }
                while let Some(update) = updates.recv().await {
                    publisher.apply(update);
                }
            });
        };
        std::thread::Builder::new().name("terrace-events".into()).spawn(work)?;
        Ok(Tap::new(sender))
    }
}

fn listen(service: Service, (host, port): (String, u16)) -> io::Result<Socket> {
    let listener = std::net::TcpListener::bind((host.as_str(), port)).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {host}:{port}: {error}"))
    })?;
    listener.set_nonblocking(true)?;
    Ok(Socket::Listening(service, listener))
}

impl Socket {
    fn log(&self, rank: usize) -> io::Result<()> {
        let (service, address) = match self {
            Self::Listening(service, listener) => (service, listener.local_addr()?),
            Self::Connecting(host, port) => {
                tracing::info!("worker {rank} sends KV events, with prompts, to {host}:{port}");
                return Ok(());
            }
        };
        let does = match service {
            Service::Publish => "publishes",
            Service::Replay => "replays",
        };
        tracing::info!("worker {rank} {does} KV events at tcp://{address}");
        if !address.ip().is_loopback() {
            tracing::warn!("anyone who can reach {address} may read prompts there, with no key");
        }
        Ok(())
    }

    async fn serve(self, publisher: Rc<Publisher>, rank: usize) {
        match self {
            Self::Listening(service, listener) => {
                let listener = TcpListener::from_std(listener).expect("the runtime has I/O");
                accept(service, &listener, &publisher, rank).await;
            }
            Self::Connecting(host, port) => loop {
                match TcpStream::connect((host.as_str(), port)).await {
                    Ok(stream) => converse(Service::Publish, &publisher, rank, stream).await,
                    Err(error) => tracing::debug!("{host}:{port} takes no KV events: {error}"),
                }
                sleep(RETRY).await;
            },
        }
    }
}

async fn accept(service: Service, listener: &TcpListener, publisher: &Rc<Publisher>, rank: usize) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let publisher = publisher.clone();
        spawn_local(async move {
            converse(service, &publisher, rank, stream).await;
            drop(place);
        });
    }
}

async fn converse(service: Service, publisher: &Publisher, rank: usize, stream: TcpStream) {
    let end = match service {
        Service::Publish => subscriber::serve(publisher, rank, stream).await,
        Service::Replay => replay::serve(publisher, rank, stream).await,
    };
    if let Err(error) = end {
        tracing::debug!("a connection for the KV events of worker {rank} has ended: {error}");
    }
}
