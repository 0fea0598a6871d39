//! Derives a prompt's block hashes from the ids of its trace, without making tokens.

use terrace_kvcache::BlockHash;
use terrace_traces::Request;

/// The hashes of the full blocks of the prompt of the `index`th request.
///
/// A block's hash comes from the trace's block that holds its last token, whose id stands for all
/// before it. Where the trace has no id, the block is the request's own. An answer has no ids in
/// any trace, so its blocks are the request's own too, if `with_answer` gives them hashes at all.
pub(super) fn of_request(
    request: &Request,
    index: usize,
    trace_block: Option<u32>,
    block_size: usize,
    with_answer: bool,
) -> Vec<BlockHash> {
    let trace_block = trace_block.map_or(usize::MAX, |size| size as usize);
    let per_id = trace_block.div_ceil(block_size) as u64;
    let prompt = request.input_tokens as usize;
    let hash = |position: usize| {
        let last = (position + 1) * block_size - 1;
        let shared = request.blocks.get(last / trace_block).filter(|_| last < prompt);
        let (owner, serial) = match shared.map(|id| id.index() as u64) {
            Some(id) => (id, id * per_id + position as u64 % per_id),
            None => (!(index as u64), (index << 24 | position) as u64),
        };
        let mut bytes = [0; 32];
        for (word, value) in bytes.chunks_mut(8).zip([key(serial), owner, position as u64]) {
            word.copy_from_slice(&value.to_le_bytes());
        }
        BlockHash::from_bytes(bytes)
    };
    let answer = if with_answer { request.output_tokens as usize } else { 0 };
    (0..(prompt + answer) / block_size).map(hash).collect()
}

/// The first word of a hash, whose low bits place it in an index and whose top bits tell it from
/// its neighbours there. The blocks of a prompt come and go together, so they are put side by side:
/// scattering them would spend half of a simulation on waiting for memory.
fn key(serial: u64) -> u64 {
    const SIDE_BY_SIDE: u64 = 8;
    let (run, within) = (serial / SIDE_BY_SIDE, serial % SIDE_BY_SIDE);
    let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(run)).rotate_left(32).wrapping_add(within << 57 | within)
}

/// The trace's id for a block and the block's position in its prompt, unless it is a request's own.
pub(super) fn origin(hash: &BlockHash) -> Option<(usize, u32)> {
    let bytes = hash.to_bytes();
    let word = |index: usize| u64::from_le_bytes(std::array::from_fn(|at| bytes[8 * index + at]));
    Some((u32::try_from(word(1)).ok()? as usize, word(2) as u32))
}
