//! Keeps the choices of one HTTP request from taking every place in the batch.
//!
//! Only so many of them are with the scheduler at once. Each of the others goes there when one ends,
//! and so queues behind the requests that have arrived meanwhile.

use std::collections::{BTreeMap, HashMap};

use terrace_scheduler::{Config, RequestId, Role};

use super::submission::Submission;

#[derive(Default)]
struct Family {
    scheduled: usize,
    /// By their index.
    held: BTreeMap<usize, Submission>,
}

pub(super) struct Siblings {
    /// By the id of their first choice.
    families: HashMap<RequestId, Family>,
    /// The family and the index of each choice that is held.
    held: HashMap<RequestId, (RequestId, usize)>,
    most: usize,
}

impl Siblings {
    /// A quarter of `max_num_seqs` is left for other requests.
    pub(super) fn new(config: &Config) -> Self {
        let decoding = config.ranks.iter().filter(|rank| rank.role != Role::Prefill);
        let places: usize = decoding.map(|rank| rank.limits.max_num_seqs).sum();
        let most = (places - places.div_ceil(4)).max(1);
        Self { families: HashMap::new(), held: HashMap::new(), most }
    }

    /// Gives a choice back if it may go to the scheduler now, and otherwise holds it.
    pub(super) fn arrive(&mut self, choice: Submission) -> Option<Submission> {
        let family = self.families.entry(choice.first).or_default();
        if family.scheduled < self.most {
            family.scheduled += 1;
            return Some(choice);
        }
        self.held.insert(choice.request.id, (choice.first, choice.index));
        family.held.insert(choice.index, choice);
        None
    }

    /// Gives a choice back out of turn, if it is held. It counts as being with the scheduler.
    pub(super) fn release(&mut self, id: RequestId) -> Option<Submission> {
        let (first, index) = self.held.remove(&id)?;
        let family = self.families.get_mut(&first)?;
        family.scheduled += 1;
        family.held.remove(&index)
    }

    /// Notes that a choice has left the scheduler, and gives the one that takes its place.
    pub(super) fn leave(&mut self, first: RequestId) -> Option<Submission> {
        let family = self.families.get_mut(&first)?;
        family.scheduled -= 1;
        match family.held.values().next().map(|next| next.request.id) {
            Some(next) if family.scheduled < self.most => return self.release(next),
            None if family.scheduled == 0 => drop(self.families.remove(&first)),
            _ => {}
        }
        None
    }
}
