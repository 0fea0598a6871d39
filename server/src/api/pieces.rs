//! JSON that is written a piece at a time, as its client reads.
//!
//! A logprob takes 8 bytes until it is written, and a hundred times that as a JSON value. So only
//! one token's are ever a value at once.

use std::convert::Infallible;
use std::iter::once;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt};
use serde_json::Value;

/// How much is written before other tasks get the thread.
const BATCH_BYTES: usize = 64 << 10;

/// The text of one JSON value.
pub(super) struct Pieces(Box<dyn Iterator<Item = String> + Send>);

impl From<Value> for Pieces {
    fn from(value: Value) -> Self {
        Self::raw(value.to_string())
    }
}

impl Pieces {
    pub(super) fn raw(json: String) -> Self {
        Self(Box::new(once(json)))
    }

    /// A list whose items are made only when they are written.
    pub(super) fn list(items: impl Iterator<Item = impl Into<Self>> + Send + 'static) -> Self {
        let items = items.enumerate().flat_map(|(index, item)| {
            (index > 0).then(|| ",".to_owned()).into_iter().chain(item.into().0)
        });
        Self(Box::new(once("[".into()).chain(items).chain(once("]".into()))))
    }

    /// An object with the fields of the object `known`, and then `more`, whose keys need no escapes.
    pub(super) fn object<const N: usize>(known: &Value, more: [(&'static str, Self); N]) -> Self {
        Self::raw_object(known.to_string(), more)
    }

    /// The same, with the known fields as the text of an object.
    pub(super) fn raw_object<const N: usize>(
        mut start: String,
        more: [(&'static str, Self); N],
    ) -> Self {
        start.pop();
        let has_fields = start.len() > 1;
        let more = more.into_iter().enumerate().flat_map(move |(index, (key, value))| {
            let comma = if has_fields || index > 0 { "," } else { "" };
            once(format!("{comma}\"{key}\":")).chain(value.0)
        });
        Self(Box::new(once(start).chain(more).chain(once("}".into()))))
    }

    pub(super) fn into_text(self) -> String {
        self.0.collect()
    }

    /// The next part of the text. Only the last is shorter than [`BATCH_BYTES`].
    fn batch(&mut self) -> String {
        let mut text = String::new();
        while text.len() < BATCH_BYTES
            && let Some(piece) = self.0.next()
        {
            text += &piece;
        }
        text
    }
}

impl IntoResponse for Pieces {
    fn into_response(mut self) -> Response {
        let first = self.batch();
        let body = if first.len() < BATCH_BYTES {
            Body::from(first)
        } else {
            let rest = stream::unfold(self, |mut pieces| async move {
                tokio::task::yield_now().await;
                let text = pieces.batch();
                (!text.is_empty()).then_some((text, pieces))
            });
            Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>))
        };
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}
