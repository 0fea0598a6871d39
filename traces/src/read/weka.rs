//! WEKA's agent conversations: one JSON object each, with sub-agents nested among the requests.

use std::time::Duration;

use super::Format;
use super::cells::span;
use super::error::{Fault, Problem};
use super::json::{positive, tokens};
use super::number::{self, Numbers};
use super::object::Object;
use super::scan::{Row, Scan, Turn};

/// How deep sub-agents may nest.
const MAX_DEPTH: usize = 16;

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
    Agent { scope, start: Duration::ZERO, depth: 0, last: None, is_new: true }
        .read(conversation, scan)
}

/// The main agent or a sub-agent, whose requests follow one another.
struct Agent {
    scope: u32,
    /// Where its own clock starts.
    start: Duration,
    depth: usize,
    /// Its latest request, or before its first one the request that started it.
    last: Option<Earlier>,
    is_new: bool,
}

impl Agent {
    fn read(mut self, container: &Object, scan: &mut Scan) -> Result<(), Problem> {
        if self.depth > MAX_DEPTH {
            let reason = format!("sub-agents are nested more than {MAX_DEPTH} deep");
            return Err(Fault::Bad(reason).at(container.place("requests")));
        }
        for entry in container.list("requests")? {
            let result = self.read_entry(&entry, scan);
            scan.tolerate(result)?;
        }
        Ok(())
    }

    fn read_entry(&mut self, entry: &Object, scan: &mut Scan) -> Result<(), Problem> {
        let unit = scan.options.time_unit.map_or(1e6, |unit| unit.micros());
        let seconds = |text: &str| {
            span(Numbers::new(None, b',').real(text)? * unit)
                .ok_or_else(|| Fault::is_not(text, "a length of time"))
        };
        let arrival = self.start + entry.required("t", seconds)?;
        if entry.json("requests").is_some() {
            let sub_agent = Self { start: arrival, depth: self.depth + 1, is_new: true, ..*self };
            return sub_agent.read(entry, scan);
        }
        let input = entry.required("in", tokens)?;
        let output = entry.required("out", tokens)?;
        let names = entry.required("hash_ids", number::names)?;
        scan.check_block_count(names.len(), input, entry.line())
            .map_err(|fault| fault.at(entry.place("hash_ids")))?;
        let elapsed = entry.optional("api_time", seconds)?;
        let think = match self.last {
            // A sub-agent's own first think time is zero: its clock starts with it.
            Some(starter) if self.is_new => Some(arrival.saturating_sub(starter.ended)),
            _ => entry.optional("think_time", seconds)?,
        };
        let id = scan.rows();
        let after = self.last.map(|last| last.id);
        let turn = Turn { session: None, id: Some(id), after, think, elapsed };
        let blocks = scan.chain(self.scope, names);
        let row = Row { micros: arrival.as_micros() as i64, input, output, blocks, turn };
        scan.push(row, entry.line()).map_err(|fault| fault.at(entry.place("t")))?;
        self.last = Some(Earlier { id, ended: arrival + elapsed.unwrap_or_default() });
        self.is_new = false;
        Ok(())
    }
}
