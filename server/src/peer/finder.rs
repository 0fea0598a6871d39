//! Asks the peers how much of a prompt they have cached.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded};
use terrace_kvcache::{BlockHash, PeerId};
use terrace_scheduler::{PEER_ANSWER_TIME, RequestId};

use super::Session;
use super::network::Network;
use super::wire::MAX_FIND_ROWS;

/// Questions that may wait for one peer. It is not asked any more.
const MAX_QUESTIONS: usize = 4096;
/// A peer that answered too late or not at all is not asked for this long.
const REST: Duration = Duration::from_secs(2);

struct Question {
    request: RequestId,
    rows: Arc<[BlockHash]>,
    asked: Instant,
}

/// One thread for each peer. They end when this is dropped.
#[derive(Default)]
pub(crate) struct Finder(Vec<(Sender<Question>, Arc<AtomicBool>)>);

impl Finder {
    /// `has` hears how many rows of a request's prompt a peer has.
    pub(crate) fn spawn(
        network: &Network,
        has: impl Fn(RequestId, PeerId, usize) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let spawn = |peer| {
            let ((sender, questions), session) = (bounded(MAX_QUESTIONS), network.session(peer));
            let (has, is_late) = (has.clone(), Arc::new(AtomicBool::new(false)));
            let flag = is_late.clone();
            let work = move || ask(session, &questions, &flag, |id, rows| has(id, peer, rows));
            std::thread::Builder::new().name("terrace-find".into()).spawn(work)?;
            Ok((sender, is_late))
        };
        (0..network.peers.len() as u32).map(PeerId).map(spawn).collect::<io::Result<_>>().map(Self)
    }

    pub(crate) fn peers(&self) -> usize {
        self.0.len()
    }

    /// Asks each peer that can answer in time, and returns the others.
    pub(crate) fn find(&self, request: RequestId, rows: &Arc<[BlockHash]>) -> Vec<PeerId> {
        let is_asked = |(sender, is_late): &(Sender<Question>, Arc<AtomicBool>)| {
            let question = Question { request, rows: rows.clone(), asked: Instant::now() };
            !is_late.load(Ordering::Relaxed) && sender.try_send(question).is_ok()
        };
        (0..).zip(&self.0).filter(|(_, peer)| !is_asked(peer)).map(|(id, _)| PeerId(id)).collect()
    }
}

fn ask(
    mut session: Session,
    questions: &Receiver<Question>,
    is_late: &AtomicBool,
    has: impl Fn(RequestId, usize),
) {
    for Question { request, rows, asked } in questions {
        let found = session.find(&rows[..rows.len().min(MAX_FIND_ROWS)]);
        has(request, found.unwrap_or(0));
        if asked.elapsed() > PEER_ANSWER_TIME {
            is_late.store(true, Ordering::Relaxed);
            let until = Instant::now() + REST;
            while let Ok(question) = questions.recv_deadline(until) {
                has(question.request, 0);
            }
            is_late.store(false, Ordering::Relaxed);
        }
    }
}
