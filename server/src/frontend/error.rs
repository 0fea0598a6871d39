//! Why a request was refused or cut off.

use std::fmt::Display;

pub(crate) type RequestResult<T> = Result<T, RequestError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    Invalid,
    Forbidden,
    /// The client fell behind.
    TooSlow,
    /// It may work later.
    Busy,
    Internal,
    Unavailable,
}

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub(crate) struct RequestError {
    pub(crate) kind: ErrorKind,
    pub(crate) problem: String,
    /// The field that it is about, by the name that the request has for it.
    pub(crate) field: Option<String>,
    pub(crate) code: Option<&'static str>,
}

impl RequestError {
    pub(super) fn new(kind: ErrorKind, problem: impl Into<String>) -> Self {
        Self { kind, problem: problem.into(), field: None, code: None }
    }

    pub(super) fn invalid(field: &str, problem: impl Display) -> Self {
        Self { field: Some(field.into()), ..Self::new(ErrorKind::Invalid, problem.to_string()) }
    }

    pub(crate) fn worker_stopped() -> Self {
        Self::new(ErrorKind::Unavailable, "the model has stopped; see the server's log")
    }

    pub(crate) fn shutting_down() -> Self {
        Self::new(ErrorKind::Unavailable, "the server is shutting down").with_code("shutting_down")
    }

    pub(super) fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }
}
