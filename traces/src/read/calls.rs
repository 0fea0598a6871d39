//! The model calls of a log, held until its end and then tied into conversations.
//!
//! A log is written as calls end, and names no turn before a call and no blocks. Both are worked
//! out here: from the text where it was logged, and else from sessions, lengths and cached tokens.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::body::Body;
use super::error::{Place, Problem};
use super::format::Format;
use super::history::block_size;
use super::prefixes::Prefixes;
use super::scan::{Row, Scan, Turn};
use crate::Text;

/// A call is compared with this many before it in its session, and with this many of any session.
const IN_SESSION: usize = 64;
const RECENT: usize = 1000;
/// A logger may note the end of an answer a little after the client has gone on: by this
/// much, and by a tenth of the call at most.
const LATE_END_MICROS: i64 = 50_000;

/// One call as a log has it.
#[derive(Default)]
pub(crate) struct Call {
    pub(crate) line: u64,
    pub(crate) start_micros: i64,
    pub(crate) end_micros: i64,
    pub(crate) input: u32,
    pub(crate) output: u32,
    /// The prompt tokens that the server found in its cache.
    pub(crate) cached: Option<u32>,
    pub(crate) session: Option<u64>,
    pub(crate) content: Content,
}

/// What is kept of a call's text.
#[derive(Default)]
pub(crate) struct Content {
    /// Its prompt among the [`Prefixes`].
    node: Option<usize>,
    text: Option<Arc<Text>>,
}

/// The prompts of a log.
#[derive(Default)]
pub(crate) struct Prompts(Prefixes);

impl Prompts {
    /// Takes note of a prompt of `input` tokens, if the log has its text.
    pub(crate) fn add(&mut self, body: Option<Body>, input: u32, scan: &mut Scan) -> Content {
        let Some(body) = body else { return Content::default() };
        let node = self.0.of_text(&body.passages().collect::<Vec<_>>(), input);
        Content { node, text: scan.keep_text(|| Some(body)) }
    }

    /// Passes `calls` on to `scan` as requests.
    pub(crate) fn resolve(
        self,
        format: Format,
        mut calls: Vec<Call>,
        scan: &mut Scan,
    ) -> Result<(), Problem> {
        let Self(mut prefixes) = self;
        calls.sort_by_key(|call| call.start_micros);
        let has_signs = calls.iter().any(|c| c.content.node.is_some() || c.cached > Some(0));
        let turns_before = link(&mut calls, &mut prefixes, scan);
        let tokens = calls.iter().map(|call| u64::from(call.input)).sum();
        let size = block_size(tokens, None, scan)?;
        // Without a sign of any sharing, the trace has lengths only.
        let shares = has_signs || turns_before.iter().any(Option::is_some);
        let blocks = shares.then(|| prefixes.into_blocks(size, scan));
        scan.describe(format, true, Some(size));
        for (at, (call, before)) in calls.iter().zip(turns_before).enumerate() {
            let pause =
                |before: usize| (call.start_micros - calls[before].end_micros).max(0) as u64;
            let turn = Turn {
                id: Some(at as u64),
                after: before.map(|before| before as u64),
                think: before.map(|before| Duration::from_micros(pause(before))),
                ..Turn::default()
            };
            let Call { start_micros: micros, input, output, line, .. } = *call;
            let blocks = blocks.as_ref().map_or(Vec::new(), |all| all.of(call.content.node, input));
            let row = Row { micros, input, output, blocks, turn, text: call.content.text.clone() };
            let result = scan.push(row, line).map_err(|fault| fault.at(Place::of_line(line)));
            if let (Ok(()), Some(cached)) = (&result, call.cached) {
                scan.count_cached(cached.min(input));
            }
            scan.tolerate(result)?;
        }
        Ok(())
    }
}

/// The turn before each of the sorted `calls`. Those without text get their prefixes too.
fn link(calls: &mut [Call], prefixes: &mut Prefixes, scan: &mut Scan) -> Vec<Option<usize>> {
    let mut sessions: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
    let mut by_node: FxHashMap<usize, usize> = FxHashMap::default();
    let mut is_continued = vec![false; calls.len()];
    let mut turns_before = Vec::with_capacity(calls.len());
    for at in 0..calls.len() {
        let call = &calls[at];
        let has_ended = |&other: &usize| {
            let Call { start_micros, end_micros, .. } = calls[other];
            end_micros <= call.start_micros + LATE_END_MICROS.min((end_micros - start_micros) / 10)
        };
        let session = call.session.and_then(|id| sessions.get(&id)).map_or(&[][..], Vec::as_slice);
        let ended = session[session.len().saturating_sub(IN_SESSION)..].iter().copied();
        let ended = ended.filter(has_ended);
        let mut before = ended.clone().max_by_key(|&other| calls[other].end_micros);
        let is_open = |other: &usize| !is_continued[*other] && has_ended(other);
        let (continued, node) = match call.content.node {
            Some(node) => {
                let ancestors = prefixes.lineage(Some(node)).skip(1);
                let continued = ancestors.filter_map(|a| by_node.get(&a).copied()).find(is_open);
                before = before.or(continued);
                by_node.insert(node, at);
                (continued, node)
            }
            None => {
                // Agents of one session take turns, and each continues its own longest prompt.
                let fits = ended.filter(is_open).filter(|&other| calls[other].input <= call.input);
                let continued = fits.max_by_key(|&other| calls[other].input);
                let (source, shared) = shared_start(calls, at, continued, session);
                if shared > 0 {
                    let what = "calls without their text, whose prefix is inferred from their \
                                conversation and cached tokens";
                    scan.tally(what, call.line);
                }
                let source = source.and_then(|source| calls[source].content.node);
                (continued, prefixes.branch(source, shared, call.input))
            }
        };
        continued.into_iter().for_each(|continued| is_continued[continued] = true);
        call.session.into_iter().for_each(|id| sessions.entry(id).or_default().push(at));
        calls[at].content.node = Some(node);
        turns_before.push(before);
    }
    turns_before
}

/// The earlier call whose prompt that of call `at` starts with, and with how much of it.
///
/// A turn repeats all of the prompt that it `continued`, even if the server had evicted that.
/// Other cached tokens are put down to the prompt that is nearest to them in length.
fn shared_start(
    calls: &[Call],
    at: usize,
    continued: Option<usize>,
    session: &[usize],
) -> (Option<usize>, u32) {
    let cached = calls[at].cached.unwrap_or(0);
    let covers = |&other: &usize| cached <= calls[other].input + calls[other].output;
    let nearest = |others: &mut dyn Iterator<Item = usize>| {
        let others = others.filter(|other| cached > 0 && covers(other));
        others.min_by_key(|&other| calls[other].input.abs_diff(cached))
    };
    let cached_from = || {
        nearest(&mut session.iter().rev().take(IN_SESSION).copied())
            .or_else(|| nearest(&mut (0..at).rev().take(RECENT)))
    };
    match continued.filter(covers).is_none().then(cached_from).flatten() {
        Some(source) => (Some(source), cached),
        None => (continued, continued.map_or(0, |turn| calls[turn].input)),
    }
}
