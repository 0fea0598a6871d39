//! Counts the memory of the grammars in use. A lexer gains states as its answers are written.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use llguidance::earley::Parser;

/// What the lexers of all requests may take together.
#[derive(Debug)]
pub(super) struct LexerBudget {
    used: AtomicUsize,
    limit: usize,
    /// A lexer of up to this size is never refused, so large ones cannot crowd it out.
    small: usize,
}

impl LexerBudget {
    pub(super) fn new(limit: usize, small: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit, small }
    }
}

/// The part of a budget that one request's lexer takes, until this is dropped.
pub(super) struct Charge {
    budget: Arc<LexerBudget>,
    /// It parses nothing, but shares the lexer, whose size a `Matcher` does not tell.
    parser: Mutex<Parser>,
    bytes: AtomicUsize,
}

impl Charge {
    pub(super) fn new(budget: Arc<LexerBudget>, parser: &Parser) -> Self {
        Self { budget, parser: Mutex::new(parser.clone()), bytes: AtomicUsize::new(0) }
    }

    /// Takes the lexer's present size, and fails if the budget has no room for it.
    pub(super) fn update(&self) -> Result<(), String> {
        let parser = self.parser.lock().map_err(|_| "its lexer has failed")?;
        let (bytes, LexerBudget { used, limit, small }) =
            (parser.lexer_stats().num_bytes, &*self.budget);
        let grown = bytes.saturating_sub(self.bytes.fetch_max(bytes, Ordering::Relaxed));
        if used.fetch_add(grown, Ordering::Relaxed) + grown > *limit && bytes > *small {
            let (mib, limit) = (bytes >> 20, limit >> 20);
            return Err(format!(
                "it takes {mib} MiB, and the grammars in use are over their limit of {limit} MiB"
            ));
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tokenizer;
    use crate::chat::Thinking;
    use crate::grammar::{Grammar, Grammars, StructuredOutput};

    #[test]
    fn a_lexer_that_outgrows_the_budget_ends_and_small_ones_go_on() {
        let (tokenizer, budget) =
            (Arc::new(Tokenizer::synthetic(300)), Arc::new(LexerBudget::new(1 << 20, 512 << 10)));
        let grammars =
            Grammars { budget: budget.clone(), ..Grammars::new(tokenizer.clone(), 300, &[]) };
        let compile = |pattern: &str| {
            let content = Some(StructuredOutput::Regex(pattern.into()));
            let grammar = Grammar { thinking: Thinking::Never, calls: None, content };
            grammars.compile(&grammar.write(&tokenizer)).unwrap().0
        };
        let (mut growing, mut small) = (compile("[ab]{0,100000}"), compile("[ab]*"));
        growing.check_memory().unwrap();
        let error = (0..100_000).find_map(|_| growing.advance(&[b'a'.into()], &[]).err()).unwrap();
        assert!(error.contains("limit of 1 MiB"), "{error}");
        assert_eq!(small.advance(&[b'a'.into()], &[]).unwrap().len(), 1);
        drop((growing, small));
        assert_eq!(budget.used.load(Ordering::Relaxed), 0);
    }
}
