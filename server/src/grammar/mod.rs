//! Holds an answer to a grammar, through llguidance.

mod lark;
mod vocabulary;

use std::sync::{Arc, OnceLock};

use crossbeam::channel::{Receiver, Sender, bounded};
use llguidance::api::StopReason;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};
use terrace_scheduler::{TokenId, TokenMask};

pub(crate) use self::lark::{Callable, Form, Grammar, Tool};
use self::vocabulary::Vocabulary;
use crate::Tokenizer;

/// llguidance recurses along chains of `$ref` and lists of properties, which only the limit on a
/// schema's size bounds. Pages that it does not reach cost nothing.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// An awkward grammar takes a few hundred megabytes before llguidance gives up on it.
const MAX_COMPILERS: usize = 4;
/// The most properties of one object. Compiling them takes the square of their number.
pub(crate) const MAX_PROPERTIES: usize = 500;

/// Compiles grammars for one model.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab: usize,
    eos_tokens: Vec<TokenId>,
    /// Made when it is first needed, as it takes time and memory.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// Holds a message for each compiler that runs.
    turns: (Sender<()>, Receiver<()>),
}

impl Grammars {
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, vocab: usize, eos_tokens: &[TokenId]) -> Self {
        let (eos_tokens, turns) = (eos_tokens.to_vec(), bounded(MAX_COMPILERS));
        Self { tokenizer, vocab, eos_tokens, factory: OnceLock::new(), turns }
    }

    /// A guide at the start of an answer, and the mask of the first token.
    pub(crate) fn compile(&self, grammar: Grammar) -> Result<(Guide, TokenMask), String> {
        let factory = self.factory.get_or_init(|| self.new_factory()).as_ref()?;
        let compile = || {
            let parser = factory.create_parser(grammar.write(&self.tokenizer)).map_err(cause)?;
            let mut guide = Guide { matcher: Matcher::new(Ok(parser)), vocab: self.vocab };
            let mask = guide.mask()?.ok_or("no answer can be written in this model's tokens")?;
            Ok((guide, mask))
        };
        self.turns.0.send(()).map_err(cause)?;
        let compiled = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, compile).map_err(cause)?;
            thread.join().map_err(|_| "the compiler failed")?
        });
        self.turns.1.recv().map_err(cause)?;
        compiled
    }

    fn new_factory(&self) -> Result<ParserFactory, String> {
        let tokens = Vocabulary::new(self.tokenizer.clone(), self.vocab, &self.eos_tokens);
        let mut factory =
            ParserFactory::new_simple(&(Arc::new(tokens) as TokEnv)).map_err(cause)?;
        // Its logs and its verbose errors would quote the answer.
        factory.quiet().limits_mut().verbose_errors = false;
        // Each optional property that may come next takes four items.
        factory.limits_mut().max_items_in_row += 4 * MAX_PROPERTIES;
        Ok(factory)
    }
}

/// Where one answer stands in its grammar. Clones share what has been compiled.
#[derive(Clone)]
pub(crate) struct Guide {
    matcher: Matcher,
    vocab: usize,
}

impl Guide {
    /// Takes a token, and gives the mask of the next, or `None` if the answer is complete.
    pub(crate) fn advance(&mut self, token: TokenId) -> Result<Option<TokenMask>, String> {
        self.matcher.consume_token(token).map_err(cause)?;
        self.mask()
    }

    fn mask(&mut self) -> Result<Option<TokenMask>, String> {
        if self.matcher.is_stopped() {
            return Ok(None);
        }
        let allowed = self.matcher.compute_mask().map_err(cause)?;
        Ok(TokenMask::allowing(allowed.as_slice(), self.vocab))
    }
}

/// An error of llguidance on one line, without the excerpts of our own grammar that follow it.
fn cause(error: impl ToString) -> String {
    let text = error.to_string();
    if text.starts_with(&StopReason::NoExtensionBias.to_string()) {
        return "it allows no token at this point".into();
    }
    let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with('<'));
    lines.collect::<Vec<_>>().join(" ")
}
