//! Splits an answer in Harmony by the headers of its messages.
//!
//! A message to a tool is a call in any channel, as gpt-oss often calls from `analysis`. Preambles
//! and the final answer are content.

use std::mem::take;

use super::parts::Sorted;
use super::rules::Splitter;
use crate::chat::harmony::{
    ANALYSIS, CALL, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, NAMESPACE, RECIPIENT,
    RETURN, START,
};
use crate::chat::read::JsonScanner;
use crate::chat::tool::is_name_char;

/// Longer text is a body whose `<|message|>` the model left out.
const MAX_HEADER_BYTES: usize = 512;
const ENDS: [&str; 3] = [END, CALL, RETURN];
const HEADER_STARTS: [&str; 8] = [START, CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT, END, CALL, RETURN];

#[derive(Debug)]
enum Section {
    Header,
    Reasoning,
    Preamble,
    Final,
    Arguments(JsonScanner),
    AfterArguments,
}

#[derive(Debug)]
pub(super) struct HarmonySplit {
    rules: Splitter,
    section: Section,
    /// The header so far, or what may be the start of a marker in a body.
    held: String,
    /// Whether the body's text has yet to be set apart from that of an earlier message.
    owes_newline: bool,
}

impl HarmonySplit {
    pub(super) fn new(rules: Splitter) -> Self {
        Self { rules, section: Section::Header, held: String::new(), owes_newline: false }
    }

    pub(super) fn push(&mut self, text: &str, last: bool, out: &mut Sorted) {
        text.chars().for_each(|next| self.take_char(next, out));
        if last {
            if matches!(self.section, Section::Header) {
                self.give_up_header(out);
            }
            if !matches!(self.section, Section::Header) {
                take(&mut self.held).chars().for_each(|next| self.write(next, out));
            }
            out.end_call();
        }
    }

    /// The markers that end the body here.
    fn markers(&self) -> &'static [&'static str] {
        match &self.section {
            Section::Arguments(scanner) if scanner.is_in_string() => &[],
            Section::Final if self.rules.has_grammar => &[],
            _ if self.rules.has_grammar => &[END],
            _ => &[END, CALL, RETURN, START, CHANNEL],
        }
    }

    fn take_char(&mut self, next: char, out: &mut Sorted) {
        if out.is_complete() {
            return;
        }
        self.held.push(next);
        if matches!(self.section, Section::Header) {
            return self.read_header(out);
        }
        match self.markers().iter().find(|marker| marker.starts_with(&self.held)) {
            Some(marker) if marker.len() == self.held.len() => {
                out.end_call();
                self.section = Section::Header;
                self.read_header(out);
            }
            Some(_) => {}
            None => {
                let held = take(&mut self.held);
                let mut chars = held.chars();
                self.write(chars.next().expect("it has the last character"), out);
                chars.for_each(|next| self.take_char(next, out));
            }
        }
    }

    fn read_header(&mut self, out: &mut Sorted) {
        let header = self.held.trim_start();
        let may_be_one = |start: &&str| start.starts_with(header) || header.starts_with(start);
        if !HEADER_STARTS.iter().any(may_be_one) {
            let text = take(&mut self.held);
            self.start_body(FINAL, None, out);
            text.chars().for_each(|next| self.take_char(next, out));
        } else if header.ends_with(MESSAGE) {
            let header = take(&mut self.held);
            self.start_body(channel_in(&header).0, recipient_in(&header), out);
        } else if let Some(end) = ENDS.iter().find(|&end| header.ends_with(end)) {
            self.held.truncate(self.held.len() - end.len());
            self.give_up_header(out);
            out.end_call();
            (self.section, self.held) = (Section::Header, String::new());
        } else if self.held.len() > MAX_HEADER_BYTES {
            self.give_up_header(out);
        }
    }

    /// Keeps the text of a message that has no `<|message|>`. A header that was cut off has none.
    fn give_up_header(&mut self, out: &mut Sorted) {
        let header = take(&mut self.held);
        let (channel, text) = channel_in(&header);
        let words = [ANALYSIS, COMMENTARY, FINAL, "json"].into_iter().chain(HEADER_STARTS);
        let is_header = words.into_iter().any(|word| word.starts_with(text))
            || [RECIPIENT, "json<", "<|"].iter().any(|start| text.starts_with(start));
        if !is_header {
            self.start_body(channel, None, out);
            text.chars().for_each(|next| self.write(next, out));
        }
    }

    /// A message to a tool that the request does not have, such as a browser, stays in reasoning.
    fn start_body(&mut self, channel: &str, recipient: Option<&str>, out: &mut Sorted) {
        let tool = recipient.zip(self.rules.calls.as_ref()).and_then(|(recipient, calls)| {
            let is_known = calls.tools.iter().any(|tool| tool.name == recipient);
            let name = recipient.strip_prefix(NAMESPACE).filter(|name| !name.is_empty());
            name.or(is_known.then_some(recipient))
        });
        (self.section, self.owes_newline) = match (tool, channel) {
            (Some(name), _) => {
                out.start_call(name.into());
                (Section::Arguments(JsonScanner::default()), false)
            }
            (None, FINAL) => (Section::Final, out.has_content),
            _ if channel == ANALYSIS || recipient.is_some() => {
                (Section::Reasoning, out.has_reasoning)
            }
            _ => (Section::Preamble, out.has_content),
        };
    }

    fn write(&mut self, next: char, out: &mut Sorted) {
        let text = if take(&mut self.owes_newline) { format!("\n{next}") } else { next.into() };
        match &mut self.section {
            Section::Reasoning => out.reasoning(&text),
            Section::Preamble | Section::Final => out.content(&text),
            Section::Arguments(scanner) => {
                out.arguments(text);
                if scanner.push(next) {
                    out.end_call();
                    self.section = Section::AfterArguments;
                }
            }
            Section::Header | Section::AfterArguments => {}
        }
    }
}

/// The channel, which is empty if it is none of the three, and the text after it.
fn channel_in(header: &str) -> (&'static str, &str) {
    let text = header.split_once(CHANNEL).map_or("", |(_, text)| text.trim_start());
    let known = |channel| Some((channel, text.strip_prefix(channel)?.trim_start()));
    [ANALYSIS, COMMENTARY, FINAL].into_iter().find_map(known).unwrap_or(("", text))
}

fn recipient_in(header: &str) -> Option<&str> {
    let name = |text: &'_ str| text.find(|next| !is_name_char(next)).unwrap_or(text.len());
    let mut recipients = header.split(RECIPIENT).skip(1).map(|text| &text[..name(text)]);
    recipients.find(|&recipient| !["", "assistant", "user"].contains(&recipient))
}
