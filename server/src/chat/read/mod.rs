//! Readers of one tool call as it is written. Whatever the format, they give its arguments as JSON.

mod gemma;
mod json;
mod reader;
mod scanner;
mod xml;

pub(super) use self::gemma::GemmaReader;
pub(super) use self::json::JsonReader;
pub(super) use self::reader::{CallReader, Found};
pub(super) use self::scanner::JsonScanner;
pub(crate) use self::scanner::{close_json, is_object};
pub(super) use self::xml::XmlReader;
