//! The latest batches of one rank, by sequence number.

use std::collections::VecDeque;
use std::rc::Rc;

/// The memory that they may take, unless the last alone is larger.
const MAX_BYTES: usize = 64 << 20;

pub(super) struct History {
    most: u64,
    batches: VecDeque<Rc<[u8]>>,
    bytes: usize,
    end: u64,
}

impl History {
    /// Keeps at most this many batches, and at least the last.
    pub(super) fn new(most: u64) -> Self {
        Self { most, batches: VecDeque::new(), bytes: 0, end: 0 }
    }

    /// The number of the oldest batch.
    pub(super) fn start(&self) -> u64 {
        self.end - self.batches.len() as u64
    }

    /// The number that the next batch gets.
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn get(&self, sequence: u64) -> Option<Rc<[u8]>> {
        self.batches.get(sequence.checked_sub(self.start())?.try_into().ok()?).cloned()
    }

    pub(super) fn push(&mut self, batch: Rc<[u8]>) {
        self.bytes += batch.len();
        while (self.batches.len() as u64 >= self.most || self.bytes > MAX_BYTES)
            && let Some(oldest) = self.batches.pop_front()
        {
            self.bytes -= oldest.len();
        }
        self.batches.push_back(batch);
        self.end += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_bounded_in_batches_and_in_bytes() {
        let mut history = History::new(5);
        (0..8).for_each(|byte| history.push([byte].into()));
        assert_eq!((history.start(), history.end()), (3, 8));
        let found = [2, 3, 7, 8].map(|sequence| history.get(sequence).map(|batch| batch[0]));
        assert_eq!(found, [None, Some(3), Some(7), None]);

        let large: Rc<[u8]> = vec![0; MAX_BYTES / 2].into();
        (0..3).for_each(|_| history.push(large.clone()));
        assert_eq!((history.start(), history.end()), (9, 11));
    }
}
