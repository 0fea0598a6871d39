//! A consumer of KV events, with a ZeroMQ implementation other than the server's.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::Value;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use crate::client::until;
use crate::process::Served;

const BLOCK: usize = 16;

/// The topic, the sequence number and the payload.
pub(super) type Message = Vec<Vec<u8>>;

/// What the events say that a worker has. Like a router, it finds blocks by their tokens.
#[derive(Default)]
pub(super) struct Mirror {
    pub(super) messages: Vec<Message>,
    pub(super) clears: usize,
    /// The media that have lost a block.
    pub(super) removed: HashSet<String>,
    /// Each block that was ever stored, by its parent and its tokens.
    pub(super) children: HashMap<(Option<u64>, Vec<u64>), u64>,
    known: HashSet<u64>,
    stored: HashSet<(String, u64)>,
}

fn numbers(list: &Value) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).collect()
}

fn sequence(message: &Message) -> u64 {
    u64::from_be_bytes(message[1][..].try_into().unwrap())
}

impl Mirror {
    pub(super) fn apply(&mut self, message: Message, worker: u64) {
        let (seconds, events, rank): (f64, Vec<Value>, u64) =
            rmp_serde::from_slice(&message[2]).unwrap();
        assert!(seconds > 1e9 && rank == worker);
        let next = self.messages.last().map_or(0, |last| sequence(last) + 1);
        let is_snapshot = events[0]["type"] == "AllBlocksCleared";
        assert!(sequence(&message) == next || is_snapshot && sequence(&message) > next);
        events.iter().for_each(|event| self.apply_event(event));
        self.messages.push(message);
    }

    fn apply_event(&mut self, event: &Value) {
        let medium = || event["medium"].as_str().unwrap().to_owned();
        match event["type"].as_str().unwrap() {
            "BlockStored" => {
                let (hashes, tokens) =
                    (numbers(&event["block_hashes"]), numbers(&event["token_ids"]));
                assert!(event["block_size"] == BLOCK && tokens.len() == hashes.len() * BLOCK);
                assert_eq!(event["group_idx"], 0);
                let mut parent = event["parent_block_hash"].as_u64();
                assert!(parent.is_none_or(|parent| self.known.contains(&parent)), "no parent");
                for (hash, tokens) in hashes.into_iter().zip(tokens.chunks(BLOCK)) {
                    let key = (parent.replace(hash), tokens.to_vec());
                    assert_eq!(*self.children.entry(key).or_insert(hash), hash);
                    self.known.insert(hash);
                    assert!(self.stored.insert((medium(), hash)), "stored twice");
                }
            }
            "BlockRemoved" => {
                for hash in numbers(&event["block_hashes"]) {
                    assert!(self.stored.remove(&(medium(), hash)), "never stored");
                }
                self.removed.insert(medium());
            }
            other => {
                assert_eq!(other, "AllBlocksCleared");
                self.stored.clear();
                self.clears += 1;
            }
        }
    }

    pub(super) fn count(&self, medium: &str) -> usize {
        self.stored.iter().filter(|block| block.0 == medium).count()
    }

    /// The tokens of a prompt by their nearest tier, as `/v1/kv/lookup` gives them.
    pub(super) fn lookup(&self, prompt: &[u64]) -> [u64; 4] {
        let (mut found, mut parent) = ([0; 4], None);
        for tokens in prompt.chunks_exact(BLOCK) {
            let Some(&hash) = self.children.get(&(parent, tokens.to_vec())) else { break };
            let has = |medium: &&str| self.stored.contains(&(medium.to_string(), hash));
            let Some(tier) = ["GPU", "CPU", "", "STORAGE"].iter().position(has) else { break };
            found[tier] += BLOCK as u64;
            parent = Some(hash);
        }
        found
    }
}

/// The address at which the log says that a worker `publishes` or `replays`.
pub(super) fn endpoint(server: &Served, worker: u64, does: &str) -> String {
    let log = server.log();
    let (_, rest) = log.split_once(&format!("worker {worker} {does} KV events at ")).unwrap();
    rest.lines().next().unwrap().into()
}

fn frames(message: ZmqMessage) -> Message {
    message.iter().map(|frame| frame.to_vec()).collect()
}

pub(super) struct Subscriber(Arc<Mutex<Mirror>>);

impl Subscriber {
    pub(super) async fn new(server: &Served, worker: u64, topic: &str) -> Self {
        let subscribers = || server.log().matches("subscribes to the KV events").count();
        let (before, mut socket) = (subscribers(), SubSocket::new());
        socket.connect(&endpoint(server, worker, "publishes")).await.unwrap();
        socket.subscribe(topic).await.unwrap();
        until("it has subscribed", async || subscribers() > before).await;
        Self::reading(socket, worker)
    }

    pub(super) fn reading(mut socket: SubSocket, worker: u64) -> Self {
        let mirror = Arc::<Mutex<Mirror>>::default();
        let shared = mirror.clone();
        tokio::spawn(async move {
            while let Ok(message) = socket.recv().await {
                shared.lock().unwrap().apply(frames(message), worker);
            }
        });
        Self(mirror)
    }

    /// It panics if an event was wrong.
    pub(super) fn mirror(&self) -> MutexGuard<'_, Mirror> {
        self.0.lock().unwrap()
    }
}

/// The messages that are replayed from `first` on.
pub(super) async fn replay(address: &str, first: u64) -> Vec<Message> {
    let (mut socket, mut request) = (DealerSocket::new(), ZmqMessage::from(""));
    socket.connect(address).await.unwrap();
    request.push_back(first.to_be_bytes().to_vec().into());
    socket.send(request).await.unwrap();
    let mut messages = Vec::new();
    loop {
        let mut message = frames(socket.recv().await.unwrap());
        assert!(message.remove(0).is_empty());
        if message == [vec![], vec![0xff; 8], vec![]] {
            return messages;
        }
        messages.push(message);
    }
}
