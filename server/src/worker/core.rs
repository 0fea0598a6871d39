//! The handle by which other threads reach the scheduler.

use std::sync::Arc;

use crossbeam::channel::Sender;
use terrace_kvcache::{BlockHash, OverQuota, PeerId, RankId};
use terrace_scheduler::{
    BackendError, ChunkOutput, Content, HeldForPeer, Hint, HintRefusal, RequestId, Scheduler,
    TokenMask,
};
use tokio::sync::oneshot;

use super::submission::Submission;
use crate::grammar::GrammarMatcher;

/// Hears that a hint was accepted, and later how many rows it holds.
pub(crate) type HintReply = Result<oneshot::Receiver<Result<usize, OverQuota>>, HintRefusal>;

/// The channel of these needs no bound of its own: each belongs to an admitted request, a step, a
/// transfer, or a connection that waits for its answer.
pub(super) enum Message {
    Submit(Vec<Submission>),
    /// `answered` says that a stop string ended it, and not its client.
    Cancel {
        id: RequestId,
        answered: bool,
    },
    Stepped(RankId, Vec<ChunkOutput>),
    /// A grammar matcher is back, with the result of [`GrammarMatcher::advance`].
    MaskReady(RequestId, Box<GrammarMatcher>, Result<Vec<Arc<TokenMask>>, String>),
    Hint(Hint, Arc<Vec<BlockHash>>, oneshot::Sender<HintReply>),
    NamePrompt(Content),
    EndLease(PeerId, u64),
    Call(Box<dyn FnOnce(&mut Scheduler) + Send>),
    /// A backend has failed, or the server is done.
    Stop(Result<(), BackendError>),
}

/// Each answer is `None` if the engine has stopped.
#[derive(Clone)]
pub(crate) struct Core(pub(super) Sender<Message>);

impl Core {
    pub(super) fn send(&self, message: Message) -> bool {
        self.0.send(message).is_ok()
    }

    /// Has the scheduler's thread run `call`.
    pub(crate) fn tell(&self, call: impl FnOnce(&mut Scheduler) + Send + 'static) {
        self.send(Message::Call(Box::new(call)));
    }

    /// The same, with its result.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(move |scheduler| drop(reply.send(call(scheduler))));
        answer.await.ok()
    }

    pub(crate) async fn hint(&self, hint: Hint, hashes: Arc<Vec<BlockHash>>) -> Option<HintReply> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Hint(hint, hashes, reply));
        answer.await.ok()
    }

    /// Gives the tokens that a hint's blocks hold, which their KV events need.
    pub(crate) fn name_prompt(&self, content: Content) {
        self.send(Message::NamePrompt(content));
    }

    /// Tells a peer that no request will come for the blocks that it keeps.
    pub(crate) fn end_lease(&self, peer: PeerId, lease: u64) {
        self.send(Message::EndLease(peer, lease));
    }

    /// Holds the longest run of these blocks, from the first, that one rank has.
    pub(crate) async fn hold_for_peer(&self, hashes: Vec<BlockHash>) -> Option<Held> {
        let core = self.clone();
        self.ask(move |scheduler| Held { core, found: scheduler.hold_for_peer(&hashes) }).await
    }
}

/// Blocks that stay as they are until this is dropped.
pub(crate) struct Held {
    core: Core,
    pub(crate) found: HeldForPeer,
}

impl Drop for Held {
    fn drop(&mut self) {
        let holds = std::mem::take(&mut self.found.holds);
        self.core.tell(move |scheduler| holds.into_iter().for_each(|id| scheduler.let_go(id)));
    }
}
