//! Holds an answer to a grammar, through llguidance.

mod callable;
mod lark;
mod memory;
mod native;
mod sets;
mod trial;
mod vocabulary;

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use llguidance::api::StopReason;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};
use terrace_scheduler::{TokenId, TokenMask};

pub(crate) use self::callable::Callable;
pub(crate) use self::lark::{Grammar, GrammarSource, StructuredOutput};
use self::memory::{Charge, LexerBudget};
use self::sets::{SetGuard, quoting_tokens};
pub use self::trial::GrammarTrial;
use self::vocabulary::Vocabulary;
use crate::Tokenizer;

/// llguidance recurses along chains of `$ref` and lists of properties, which only the limit on a
/// schema's size bounds. Pages that it does not reach cost nothing.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// What the lexers of all requests may take together, by llguidance's count, and the size up to
/// which one is let through anyway.
const MAX_LEXER_BYTES: usize = 1 << 30;
const SMALL_LEXER_BYTES: usize = 2 << 20;
/// No further mask along a draft is begun after this long, so that the next step need not go without them.
const DRAFT_MASK_TIME: Duration = Duration::from_millis(1);
/// The most properties of one object. Compiling them takes the square of their number.
pub(crate) const MAX_PROPERTIES: usize = 500;

/// Compiles grammars for one model.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab: usize,
    eos_tokens: Vec<TokenId>,
    /// Made when it is first needed, as it takes time and memory.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// The tokens that can end a string, found when a grammar first has a set.
    quoting: OnceLock<Arc<[TokenId]>>,
    budget: Arc<LexerBudget>,
}

impl Grammars {
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, vocab: usize, eos_tokens: &[TokenId]) -> Self {
        let budget = Arc::new(LexerBudget::new(MAX_LEXER_BYTES, SMALL_LEXER_BYTES));
        let (factory, quoting) = Default::default();
        Self { tokenizer, vocab, eos_tokens: eos_tokens.to_vec(), factory, quoting, budget }
    }

    /// A grammar matcher at the start of an answer, and the mask of the first token.
    pub(crate) fn compile(
        &self,
        source: &GrammarSource,
    ) -> Result<(GrammarMatcher, TokenMask), String> {
        let factory = self.factory.get_or_init(|| {
            let tokens = Vocabulary::new(self.tokenizer.clone(), self.vocab, &self.eos_tokens);
            new_factory(&(Arc::new(tokens) as TokEnv))
        });
        let factory = factory.as_ref()?;
        let compile = || {
            let parser = factory.create_parser(source.parse().map_err(cause)?).map_err(cause)?;
            let charge = Arc::new(Charge::new(self.budget.clone(), &parser.parser));
            let inner = Arc::new(Matcher::new(Ok(parser)));
            let tokens = factory.tok_env().clone();
            let quoting = || self.quoting.get_or_init(|| quoting_tokens(tokens.tok_trie())).clone();
            let sets = source.1.guard(quoting).map(Arc::new);
            let mut matcher = GrammarMatcher { inner, sets, tokens, charge, vocab: self.vocab };
            let mask = matcher.mask()?.ok_or("no answer can be written in this model's tokens")?;
            Ok((matcher, mask))
        };
        on_large_stack(compile).map_err(cause)?
    }
}

fn new_factory(tokens: &TokEnv) -> Result<ParserFactory, String> {
    let mut factory = ParserFactory::new_simple(tokens).map_err(cause)?;
    // Its logs and its verbose errors would quote the answer.
    factory.quiet().limits_mut().verbose_errors = false;
    // Each optional property that may come next takes four items.
    factory.limits_mut().max_items_in_row += 4 * MAX_PROPERTIES;
    Ok(factory)
}

/// Fails only if there is no thread to be had.
fn on_large_stack<T: Send>(
    compile: impl FnOnce() -> Result<T, String> + Send,
) -> io::Result<Result<T, String>> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let compiled = thread.spawn_scoped(scope, compile)?.join();
        Ok(compiled.unwrap_or_else(|_| Err("the compiler failed".into())))
    })
}

/// Where one answer stands in its grammar. Clones share what has been compiled.
#[derive(Clone)]
pub(crate) struct GrammarMatcher {
    /// Shared with its clones until it advances, so a choice that waits takes no memory.
    inner: Arc<Matcher>,
    sets: Option<Arc<SetGuard>>,
    tokens: TokEnv,
    charge: Arc<Charge>,
    vocab: usize,
}

impl GrammarMatcher {
    /// Takes the tokens of a step. It gives the mask of the next token, and then the one after each
    /// token of `draft` for as long as the grammar allows that; or none if the answer is complete.
    pub(crate) fn advance(
        &mut self,
        tokens: &[TokenId],
        draft: &[TokenId],
    ) -> Result<Vec<Arc<TokenMask>>, String> {
        let start = Instant::now();
        let Some(next) = self.mask_after(tokens)? else { return Ok(Vec::new()) };
        let (mut masks, mut ahead) = (vec![Arc::new(next)], self.clone());
        for (index, &token) in draft.iter().enumerate() {
            if masks[index].bans(token) || start.elapsed() > DRAFT_MASK_TIME {
                break;
            }
            // An error counts only once the answer really gets there.
            let Ok(Some(mask)) = ahead.mask_after(&[token]) else { break };
            masks.push(Arc::new(mask));
        }
        self.check_memory().map(|()| masks)
    }

    fn mask_after(&mut self, tokens: &[TokenId]) -> Result<Option<TokenMask>, String> {
        Arc::make_mut(&mut self.inner).consume_tokens(tokens).map_err(cause)?;
        if let Some(sets) = self.sets.as_mut().map(Arc::make_mut) {
            tokens.iter().try_for_each(|&token| sets.advance(self.tokens.tok_trie(), token))?;
        }
        self.mask()
    }

    /// Counts its memory with that of the other grammars in use, and fails if there is no room.
    pub(crate) fn check_memory(&self) -> Result<(), String> {
        self.charge.update()
    }

    fn mask(&mut self) -> Result<Option<TokenMask>, String> {
        if self.inner.is_stopped() {
            return Ok(None);
        }
        let mut allowed = Arc::make_mut(&mut self.inner).compute_mask().map_err(cause)?;
        if let Some(sets) = &self.sets {
            sets.restrict(self.tokens.tok_trie(), &self.inner, &mut allowed)?;
        }
        Ok(TokenMask::allowing(allowed.as_slice(), self.vocab))
    }
}

/// An error of llguidance on one line, without the excerpts of our own grammar that follow it.
fn cause(error: impl ToString) -> String {
    let text = error.to_string();
    if text.starts_with(&StopReason::NoExtensionBias.to_string()) {
        return "it allows no token at this point".into();
    }
    let is_numbered =
        |line: &str| line.split_once(" |").is_some_and(|(n, _)| n.parse::<u32>().is_ok());
    let lines =
        text.lines().map(str::trim).take_while(|line| !line.starts_with('<') && !is_numbered(line));
    lines.collect::<Vec<_>>().join(" ")
}
