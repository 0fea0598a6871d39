//! The engine as an API sees it, with no HTTP in it.
//!
//! A [`GenerationRequest`] is made from a [`Conversation`] or from prompts. Preparing it takes a
//! thread that may block. It then becomes a [`Generation`], which gives the text, reasoning, tool
//! calls and finish of each choice as [`Delta`]s. Whole and streamed answers of every API are made of
//! those.

mod choice;
mod compile;
mod compiler;
mod conversation;
mod delta;
mod error;
mod generation;
mod handover;
mod lanes;
mod params;
mod prompt;
mod render;
mod request;
mod retention;
mod schema_limits;
mod state;
mod tools;

pub(crate) use self::conversation::{Conversation, EarlierCall, Message, Role};
pub(crate) use self::delta::{AnswerEvent, Delta, Finish, TokenLogprobs};
pub(crate) use self::error::{ErrorKind, RequestError};
pub(crate) use self::generation::{Generation, Usage};
pub(crate) use self::handover::{Handover, TRANSFER_FIELD};
pub(crate) use self::lanes::Lanes;
pub(crate) use self::params::Params;
pub(crate) use self::prompt::{MODERATE_TEXT_BYTES, Prompt};
pub(crate) use self::request::{GenerationRequest, PreparedRequest};
pub(crate) use self::retention::Retention;
pub(crate) use self::schema_limits::check_size;
pub(crate) use self::state::{Frontend, FrontendOptions};
pub(crate) use self::tools::{Tool, ToolChoice, Tools};
