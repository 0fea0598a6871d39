//! Combines patterns with "and" and "not", which the syntax of a pattern cannot, through an automaton.

use std::collections::{BTreeMap, HashMap};

use llguidance::derivre::{Regex, RegexAst, RegexBuilder, StateID};
use llguidance::regex_to_lark;

use super::budget::Budget;
use super::patterns::exact_look_aheads;

/// What compiling may take by llguidance's count, and what it counts for in the budget.
const FUEL: u64 = 10_000;
const COMPILE_STEPS: usize = 2_000;
const MAX_STATES: usize = 1024;
const MAX_PATTERN_BYTES: usize = 32 << 10;
/// The last letter of the alphabet, which stands for every character beyond ASCII.
const BEYOND_ASCII: char = '\u{80}';

/// The pattern of a language with no text.
pub(super) const NOTHING: &str = r"[^\s\S]";

/// The texts that match every pattern of `all`, and none of `none`.
pub(super) struct Language<'a> {
    pub(super) all: &'a [&'a str],
    pub(super) none: &'a [&'a str],
}

impl Language<'_> {
    /// Only its first state may be asked for: that alone has a limit on its cost.
    fn joined(&self, budget: &Budget) -> Option<Regex> {
        let bytes: usize = self.all.iter().chain(self.none).map(|pattern| pattern.len()).sum();
        budget.spend(COMPILE_STEPS + 16 * bytes)?;
        let mut builder = RegexBuilder::new();
        let mut parts = vec![RegexAst::Regex("(?s:.*)".into())];
        let signed = |ast, is_wanted| if is_wanted { ast } else { RegexAst::Not(Box::new(ast)) };
        for (patterns, is_wanted) in [(self.all, true), (self.none, false)] {
            for pattern in patterns {
                let mut conditions = Vec::new();
                for (part, holds) in exact_look_aheads(pattern)? {
                    let part = builder.mk_regex_for_serach(&regex_to_lark(&part, "dw")).ok()?;
                    conditions.push(signed(RegexAst::ExprRef(part), holds));
                }
                parts.push(signed(RegexAst::And(conditions), is_wanted));
            }
        }
        let all = builder.mk(&RegexAst::And(parts)).ok()?;
        builder.into_regex_limited(all, FUEL).ok()
    }

    pub(super) fn compile(&self, budget: &Budget) -> Option<Automaton> {
        let mut parts = Vec::new();
        for (index, pattern) in self.all.iter().chain(self.none).enumerate() {
            for (part, holds) in exact_look_aheads(pattern)? {
                budget.spend(COMPILE_STEPS + 16 * part.len())?;
                let mut builder = RegexBuilder::new();
                let regex = builder.mk_regex_for_serach(&regex_to_lark(&part, "dw")).ok()?;
                let regex = builder.into_regex_limited(regex, FUEL).ok()?;
                parts.push(Part { regex, holds, pattern: index });
            }
        }
        Some(Automaton {
            parts,
            wanted: self.all.len(),
            patterns: self.all.len() + self.none.len(),
        })
    }

    /// Whether it is sure to have no text.
    pub(super) fn is_empty(&self, budget: &Budget) -> bool {
        self.joined(budget).is_some_and(|mut regex| regex.always_empty())
    }

    /// One plain pattern for it. It allows only ASCII if the patterns tell other characters apart.
    pub(super) fn pattern(&self, budget: &Budget) -> Option<String> {
        let signs = [r"\s", r"\S", r"\p", r"\P", r"\u", r"\x", "(?i"];
        let is_alike =
            |text: &&str| text.is_ascii() && !signs.iter().any(|sign| text.contains(sign));
        let last =
            if self.all.iter().chain(self.none).all(is_alike) { BEYOND_ASCII } else { '\x7f' };
        let edges = explore(self.compile(budget)?, last, budget)?;
        if !edges.iter().any(|onward| onward.contains_key(&END)) {
            return Some(NOTHING.into());
        }
        let pattern = eliminate(edges, budget)?;
        budget.grow(|| pattern.len()).map(|()| format!("^{pattern}$"))
    }
}

/// Runs each plain pattern by itself. One step in their intersection could take any time.
pub(super) struct Automaton {
    parts: Vec<Part>,
    /// How many of the patterns must match. They come before those that must not.
    wanted: usize,
    patterns: usize,
}

/// A look-ahead of a pattern, or the rest of it.
struct Part {
    regex: Regex,
    holds: bool,
    pattern: usize,
}

impl Automaton {
    /// `None` if the budget ran out.
    pub(super) fn matches(&mut self, text: &str, budget: &Budget) -> Option<bool> {
        let start = self.start();
        let end = self.follow(&start, text, budget)?;
        Some(self.accepts(&end))
    }

    fn start(&mut self) -> Vec<StateID> {
        self.parts.iter_mut().map(|part| part.regex.initial_state()).collect()
    }

    /// States are made as they are met, at a cost that grows with the pattern.
    fn follow(&mut self, from: &[StateID], text: &str, budget: &Budget) -> Option<Vec<StateID>> {
        let one = |(Part { regex, .. }, &from): (&mut Part, &StateID)| {
            text.bytes().try_fold(from, |state, byte| {
                let before = regex.cost();
                let next = regex.transition(state, byte);
                budget.spend(1 + (regex.cost() - before) as usize / 4).map(|()| next)
            })
        };
        self.parts.iter_mut().zip(from).map(one).collect()
    }

    fn accepts(&mut self, states: &[StateID]) -> bool {
        let mut matches = vec![true; self.patterns];
        for (part, &state) in self.parts.iter_mut().zip(states) {
            matches[part.pattern] &= part.regex.is_accepting(state) == part.holds;
        }
        matches.iter().enumerate().all(|(index, &matches)| matches == (index < self.wanted))
    }
}

/// For each state, the pattern that leads to each other. State 0 is the start, and `END` the end.
type Edges = Vec<BTreeMap<usize, String>>;
const END: usize = usize::MAX;

fn explore(mut automaton: Automaton, last: char, budget: &Budget) -> Option<Edges> {
    let (mut states, mut edges) = (vec![automaton.start()], Edges::new());
    let mut numbers = HashMap::from([(states[0].clone(), 0)]);
    while let Some(state) = states.get(edges.len()).cloned() {
        (states.len() <= MAX_STATES).then_some(())?;
        let mut letters = BTreeMap::<usize, Vec<char>>::new();
        for letter in '\0'..=last {
            let next = automaton.follow(&state, letter.encode_utf8(&mut [0; 2]), budget)?;
            let number = *numbers.entry(next).or_insert_with_key(|next| {
                states.push(next.clone());
                states.len() - 1
            });
            letters.entry(number).or_default().push(letter);
        }
        let ends = automaton.accepts(&state).then(|| (END, String::new()));
        edges.push(letters.into_iter().map(|(to, all)| (to, class(&all))).chain(ends).collect());
    }
    // Only the states from which the end can be reached are kept.
    let mut is_live = vec![false; edges.len()];
    for _ in 0..edges.len() {
        budget.spend(edges.len())?;
        let before = is_live.clone();
        for (state, onward) in edges.iter().enumerate().rev() {
            is_live[state] = onward.keys().any(|&to| to == END || is_live[to]);
        }
        if is_live == before {
            break;
        }
    }
    edges.iter_mut().for_each(|onward| onward.retain(|&to, _| to == END || is_live[to]));
    Some(edges)
}

fn class(letters: &[char]) -> String {
    let spell = |letter: char| match letter.is_ascii_alphanumeric() {
        true => letter.to_string(),
        false => format!(r"\x{{{:x}}}", letter as u32),
    };
    let range = |run: &[char]| match (run[0], run[run.len() - 1]) {
        (first, BEYOND_ASCII) => format!("{}-{}", spell(first), spell(char::MAX)),
        (first, last) if first == last => spell(first),
        (first, last) => format!("{}-{}", spell(first), spell(last)),
    };
    let runs = letters.chunk_by(|&one, &next| one as u32 + 1 == next as u32);
    format!("[{}]", runs.map(range).collect::<String>())
}

/// Takes out one state after another, the deepest first, and joins the edges that led through it.
fn eliminate(mut edges: Edges, budget: &Budget) -> Option<String> {
    loop {
        let mut onward = edges.pop()?;
        let state = edges.len();
        let again = onward.remove(&state).map(|text| format!("(?:{text})*")).unwrap_or_default();
        if state == 0 {
            return Some(again + &onward.remove(&END)?);
        }
        budget.spend(state / 8)?;
        for from in &mut edges {
            let Some(before) = from.remove(&state) else { continue };
            for (&to, after) in &onward {
                let path = format!("{before}{again}{after}");
                let path = from.remove(&to).map_or(path.clone(), |old| format!("(?:{old}|{path})"));
                budget.spend(1 + path.len() / 64).filter(|()| path.len() <= MAX_PATTERN_BYTES)?;
                from.insert(to, path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_combined_pattern_matches_what_its_parts_say() {
        let budget = Budget::default();
        let compile = |pattern| Language { all: &[pattern], none: &[] }.compile(&budget).unwrap();
        for (all, none) in
            [("", "--"), ("^[a-]*$", "^(a|aa-)$"), ("^(?!a-)", "a$"), ("a", "^.{2}$")]
        {
            let pattern = Language { all: &[all], none: &[none] }.pattern(&budget).unwrap();
            let (mut combined, mut all, mut none) =
                (compile(pattern.leak()), compile(all), compile(none));
            let mut texts = vec![String::new()];
            for at in 0..500 {
                let text = texts[at].clone();
                let matches =
                    |automaton: &mut Automaton| automaton.matches(&text, &budget).unwrap();
                let expected = matches(&mut all) && !matches(&mut none);
                assert_eq!(matches(&mut combined), expected, "{text:?}");
                texts.extend(['a', '-', '語', '\n'].map(|next| format!("{text}{next}")));
            }
        }
    }
}
