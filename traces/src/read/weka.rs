//! WEKA's agent conversations: one JSON object each, with sub-agents nested among the requests.

use std::time::Duration;

use super::cells::span;
use super::error::{Fault, Problem};
use super::format::Format;
use super::number::{self, Numbers, positive, tokens};
use super::object::Object;
use super::scan::{Row, Scan, Turn, is_tool_call};

/// How deep sub-agents may nest.
const MAX_DEPTH: usize = 16;
/// Times that differ by no more than this are the same.
const ROUNDING: Duration = Duration::from_micros(1);

/// A request that a later one can wait for.
#[derive(Clone, Copy)]
struct Earlier {
    id: u64,
    ended: Duration,
}

pub(crate) fn read(conversation: &Object, scan: &mut Scan) -> Result<(), Problem> {
    let size = conversation.required("block_size", positive)?;
    let size = scan.options.block_size.unwrap_or(size);
    if let Some(other) = scan.origin().block_size.filter(|&other| other != size) {
        let reason =
            format!("blocks of {size} tokens, where the conversations before have {other}");
        return Err(Fault::Bad(reason).at(conversation.place("block_size")));
    }
    scan.describe(Format::Weka, true, Some(size));
    let scope = conversation.optional("hash_id_scope", |text| {
        let known = ["global", "local"].into_iter().find(|word| text.eq_ignore_ascii_case(word));
        known.ok_or_else(|| Fault::is_not(text, "local or global"))
    })?;
    let scope = if scope == Some("global") { 0 } else { scan.new_scope() };
    Agent::new(scope, Duration::ZERO, 0, None).read(conversation, scan).map(drop)
}

/// The main agent or a sub-agent, whose requests follow one another.
struct Agent {
    scope: u32,
    /// When it was started.
    start: Duration,
    depth: usize,
    /// Its latest request, or before its first one the request that started it.
    last: Option<Earlier>,
    is_new: bool,
    /// The last request of each sub-agent that it has started since its own last one.
    sub_agents: Vec<Earlier>,
}

impl Agent {
    fn new(scope: u32, start: Duration, depth: usize, starter: Option<Earlier>) -> Self {
        Self { scope, start, depth, last: starter, is_new: true, sub_agents: Vec::new() }
    }

    /// Reads its requests, and returns the last of them.
    fn read(mut self, container: &Object, scan: &mut Scan) -> Result<Option<Earlier>, Problem> {
        if self.depth > MAX_DEPTH {
            let reason = format!("sub-agents are nested more than {MAX_DEPTH} deep");
            return Err(Fault::Bad(reason).at(container.place("requests")));
        }
        let entries = container.list("requests")?;
        // WEKA's files restart `t` in a sub-agent, and InferenceX's keep the conversation's clock,
        // on which no request comes before its agent's start. One such request settles it for all
        // of the agent's, since a restarted clock can pass that start too.
        let mut times = entries.iter().filter_map(|entry| seconds(entry, "t", scan).ok().flatten());
        let restarts = times.any(|time| time + ROUNDING < self.start);
        let zero = if restarts { self.start } else { Duration::ZERO };
        for entry in entries {
            let result = self.read_entry(&entry, zero, scan);
            scan.tolerate(result)?;
        }
        Ok(self.last.filter(|_| !self.is_new))
    }

    /// `zero` is the time from which the entry's `t` counts.
    fn read_entry(
        &mut self,
        entry: &Object,
        zero: Duration,
        scan: &mut Scan,
    ) -> Result<(), Problem> {
        let time =
            seconds(entry, "t", scan)?.ok_or_else(|| Fault::missing().at(entry.place("t")))?;
        let arrival = zero + time;
        if entry.json("requests").is_some() {
            let sub_agent = Self::new(self.scope, arrival, self.depth + 1, self.last);
            self.sub_agents.extend(sub_agent.read(entry, scan)?);
            return Ok(());
        }
        let input = entry.required("in", tokens)?;
        let output = entry.required("out", tokens)?;
        let names = entry.optional("hash_ids", number::names)?.unwrap_or_default();
        scan.check_block_count(names.len(), input, entry.line())
            .map_err(|fault| fault.at(entry.place("hash_ids")))?;
        let elapsed = seconds(entry, "api_time", scan)?;
        let think = match self.last {
            // WEKA gives a sub-agent's first request no think time: its clock starts with it.
            Some(starter) if self.is_new => Some(arrival.saturating_sub(starter.ended)),
            _ => seconds(entry, "think_time", scan)?,
        };
        let id = scan.rows();
        let after = self.awaited(arrival, think).map(|earlier| earlier.id);
        let calls_tool = entry.optional("stop", |text| Ok(is_tool_call(text)))?.unwrap_or(false);
        let turn = Turn { session: None, id: Some(id), after, think, elapsed, calls_tool };
        let blocks = scan.chain(self.scope, names);
        let row =
            Row { micros: arrival.as_micros() as i64, input, output, blocks, turn, text: None };
        scan.push(row, entry.line()).map_err(|fault| fault.at(entry.place("t")))?;
        self.last = Some(Earlier { id, ended: arrival + elapsed.unwrap_or_default() });
        self.is_new = false;
        self.sub_agents.clear();
        Ok(())
    }

    /// The answer that `think` counts from. In WEKA's files it is the agent's own last one, and in
    /// InferenceX's that of a sub-agent which has ended since.
    fn awaited(&self, arrival: Duration, think: Option<Duration>) -> Option<Earlier> {
        let (Some(own), Some(think)) = (self.last, think) else { return self.last };
        let ended = self.sub_agents.iter().copied().filter(|last| last.ended <= arrival + ROUNDING);
        std::iter::once(own).chain(ended).min_by_key(|last| (last.ended + think).abs_diff(arrival))
    }
}

/// The length of time under `name`.
fn seconds(entry: &Object, name: &str, scan: &Scan) -> Result<Option<Duration>, Problem> {
    let unit = scan.options.time_unit.map_or(1e6, |unit| unit.micros());
    entry.optional(name, |text| {
        span(Numbers::new(None, b',').real(text)? * unit)
            .ok_or_else(|| Fault::is_not(text, "a length of time"))
    })
}
