//! Changes the size of blocks or of whole prompts, and keeps who shares what with whom.

use rustc_hash::FxHashMap;

use crate::{BlockId, Invalid, MAX_BLOCKS, MAX_TOKENS, Request, Trace};

/// Every `from` tokens become `to`.
#[derive(Clone, Copy)]
struct Ratio {
    from: u32,
    to: u32,
}

impl Ratio {
    /// Rounds up, so that nothing vanishes and a partial block stays a block.
    fn of(self, tokens: u32) -> u32 {
        (u64::from(tokens) * u64::from(self.to)).div_ceil(u64::from(self.from)) as u32
    }

    fn fits(self, requests: &[Request], context: u32) -> bool {
        requests.iter().all(|r| self.of(r.input_tokens) + self.of(r.output_tokens) <= context)
    }
}

impl Trace {
    /// The same prompts in blocks of `size` tokens. Smaller blocks that divide the old ones lose
    /// nothing; with others a shared prefix ends at the last whole block in it.
    pub fn reblock(mut self, size: u32) -> Result<Self, Invalid> {
        let size = Invalid::unless_in("the block size", size, 1..=MAX_TOKENS)?;
        let Some(old_size) = self.block_size.filter(|&old_size| old_size != size) else {
            return Ok(self);
        };
        if self.block_uses() as u64 * u64::from(old_size) / u64::from(size) > MAX_BLOCKS as u64 {
            return Err(Invalid(format!("blocks of {size} tokens need over {MAX_BLOCKS} ids")));
        }
        // A new block is named by where it ends, and by the old block that its last token is in.
        let mut ids: FxHashMap<(BlockId, u32), BlockId> = FxHashMap::default();
        for request in &mut self.requests {
            let ends = (1..=request.input_tokens.div_ceil(size)).map(|count| count * size);
            let blocks = ends.map(|end| end.min(request.input_tokens)).map_while(|end| {
                let old = *request.blocks.get(((end - 1) / old_size) as usize)?;
                let next = BlockId::new(ids.len());
                Some(*ids.entry((old, end)).or_insert(next))
            });
            request.blocks = blocks.collect();
        }
        Ok(Self::new(self.requests, Some(size), self.timed))
    }

    /// Divides every prompt and answer by one factor, so that each request fits `context` tokens.
    ///
    /// Prompts keep their block ids and the blocks become shorter. Only if blocks of one token are
    /// still too long are neighbouring blocks joined.
    pub fn shrink_to(mut self, context: u32) -> Result<Self, Invalid> {
        let context = Invalid::unless_in("--shrink-to", context, 2..=2 * MAX_TOKENS)?;
        if self.longest_context() <= context {
            return Ok(self);
        }
        let mut from = self.block_size.unwrap_or(MAX_TOKENS);
        while !(Ratio { from, to: 1 }).fits(&self.requests, context) {
            from = (from * 2).min(MAX_TOKENS);
        }
        let (mut fitting, mut too_large) = (1, from);
        while too_large - fitting > 1 {
            let to = fitting.midpoint(too_large);
            match (Ratio { from, to }).fits(&self.requests, context) {
                true => fitting = to,
                false => too_large = to,
            }
        }
        let ratio = Ratio { from, to: fitting };
        self = self.reblock(from)?;
        for request in &mut self.requests {
            request.input_tokens = ratio.of(request.input_tokens);
            request.output_tokens = ratio.of(request.output_tokens);
        }
        self.block_size = self.block_size.map(|_| ratio.to);
        Ok(self)
    }
}
