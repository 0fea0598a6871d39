//! Arrays that go to the device in one copy.

use bytemuck::Pod;

use crate::memory::Address;

/// Arrays of plain data, one after the other.
#[derive(Default)]
pub(crate) struct Packet {
    pub(crate) words: Vec<u32>,
}

/// An array in a [`Packet`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    offset: usize,
    pub(crate) len: usize,
}

impl Packet {
    pub(crate) fn push<T: Pod>(&mut self, items: &[T]) -> Section {
        let offset = self.words.len();
        self.words.extend_from_slice(bytemuck::cast_slice(items));
        Section { offset, len: items.len() }
    }
}

impl Section {
    /// Its items from `first` on, which are of type `T`, and `len` of them.
    pub(crate) fn part<T: Pod>(self, first: usize, len: usize) -> Self {
        Self { offset: self.offset + first * size_of::<T>() / size_of::<u32>(), len }
    }

    /// Where it lies once its packet is at `base`.
    pub(crate) fn address(self, base: Address) -> Address {
        base.at::<u32>(self.offset)
    }
}
