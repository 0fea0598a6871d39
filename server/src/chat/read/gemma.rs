//! Reads a call of Gemma 4: `call:NAME{key:<|"|>text<|"|>,other:[1,true]}`.
//!
//! The arguments are JSON but for their strings, which have no escapes, and their bare keys. JSON's
//! own strings are read too.

use std::mem::take;

use serde::de::IgnoredAny;

use super::reader::{CallReader, Found, MAX_NAME_PART_BYTES, escaped, from_python};
use super::scanner::JsonScanner;
use crate::chat::format::{GEMMA_END_CALL, GEMMA_NAME, GEMMA_QUOTE};
use crate::chat::tool::is_name_char;

#[derive(Debug, Default)]
enum GemmaStage {
    /// Up to the end of the tool's name.
    #[default]
    Head,
    /// In the arguments, and in no string.
    Bare,
    Quoted,
    JsonString(JsonScanner),
    Ended,
}

#[derive(Debug, Default)]
pub(crate) struct GemmaReader {
    stage: GemmaStage,
    /// The head, or a key or value that has no quotes.
    word: String,
    /// What may be the start of a marker.
    partial: String,
    /// The brackets that are open.
    open: Vec<char>,
    expects_key: bool,
    /// Whether a comma is still to be passed on. One before a closing bracket never is.
    owes_comma: bool,
    json: String,
}

impl GemmaReader {
    fn name(&self) -> Option<&str> {
        self.word.trim_start().strip_prefix(GEMMA_NAME)
    }

    fn start_item(&mut self, json: &str) {
        self.json += if take(&mut self.owes_comma) { ", " } else { "" };
        self.json += json;
    }

    /// A word that is no number, `true`, `false` or `null` is a string.
    fn end_word(&mut self) {
        let word = take(&mut self.word);
        let (word, json) = (word.trim_end(), from_python(word.trim_end()));
        if !self.expects_key && serde_json::from_str::<IgnoredAny>(json).is_ok() {
            self.start_item(json);
        } else if !word.is_empty() {
            self.start_item(&format!("\"{}\"", escaped(word)));
        }
    }

    fn take_bare(&mut self, next: char) {
        match next {
            '"' if self.word.is_empty() => {
                let mut scanner = JsonScanner::default();
                scanner.push(next);
                self.stage = GemmaStage::JsonString(scanner);
                self.start_item("\"");
            }
            '{' | '[' if self.word.is_empty() => {
                self.start_item(&next.to_string());
                self.open.push(next);
                self.expects_key = next == '{';
            }
            ':' if self.expects_key => {
                self.end_word();
                self.json += ": ";
                self.expects_key = false;
            }
            ',' => {
                self.end_word();
                (self.owes_comma, self.expects_key) = (true, self.open.last() == Some(&'{'));
            }
            '}' | ']' => {
                self.end_word();
                self.json.push(next);
                (self.owes_comma, self.expects_key) = (false, false);
                self.open.pop();
                if self.open.is_empty() {
                    self.stage = GemmaStage::Ended;
                }
            }
            _ if next.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(next),
        }
    }

    fn take_char(&mut self, next: char) {
        if let GemmaStage::JsonString(scanner) = &mut self.stage {
            scanner.push(next);
            if !scanner.is_in_string() {
                self.stage = GemmaStage::Bare;
            }
            return self.json.push(next);
        }
        self.partial.push(next);
        let is_quoted = matches!(self.stage, GemmaStage::Quoted);
        let markers: &[_] = if is_quoted { &[GEMMA_QUOTE] } else { &[GEMMA_QUOTE, GEMMA_END_CALL] };
        if !markers.iter().any(|marker| marker.starts_with(&self.partial)) {
            let partial = take(&mut self.partial);
            let mut chars = partial.chars();
            match chars.next().expect("it has the last character") {
                first if is_quoted => self.json += &escaped(&first.to_string()),
                first => self.take_bare(first),
            }
            chars.for_each(|next| self.take_char(next));
        } else if self.partial == GEMMA_END_CALL {
            self.end_word();
            self.stage = GemmaStage::Ended;
        } else if self.partial == GEMMA_QUOTE {
            self.partial.clear();
            self.end_word();
            self.start_item("\"");
            self.stage = if is_quoted { GemmaStage::Bare } else { GemmaStage::Quoted };
        }
    }
}

impl CallReader for GemmaReader {
    fn refuses(&self, next: char) -> bool {
        let Some(head) = self.undecided() else { return false };
        match (self.name(), head.trim_start()) {
            _ if head.len() > MAX_NAME_PART_BYTES => true,
            (Some(name), _) => !(is_name_char(next) || next == '{' && !name.is_empty()),
            (None, "") if next.is_whitespace() => false,
            (None, start) => !GEMMA_NAME[start.len()..].starts_with(next),
        }
    }

    fn push(&mut self, next: char) -> Found {
        match self.stage {
            GemmaStage::Head if next == '{' => {
                let name = self.name().unwrap_or_default().to_owned();
                (self.stage, self.word) = (GemmaStage::Bare, String::new());
                self.take_bare(next);
                Found::Call(name, take(&mut self.json))
            }
            GemmaStage::Head => {
                self.word.push(next);
                Found::Nothing
            }
            _ => {
                self.take_char(next);
                Found::Arguments(take(&mut self.json))
            }
        }
    }

    fn undecided(&self) -> Option<&str> {
        matches!(self.stage, GemmaStage::Head).then_some(&self.word)
    }

    fn has_ended(&self) -> bool {
        matches!(self.stage, GemmaStage::Ended)
    }
}
