//! The error for a setting that cannot be applied, and the range checks that raise it.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::MAX_SPAN;

/// A setting that is out of range or does not suit the trace. The message names its flag.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    /// Passes `value` through if it lies in `range`. NaN lies in none.
    pub fn unless_in<T>(flag: &str, value: T, range: RangeInclusive<T>) -> Result<T, Self>
    where
        T: PartialOrd + Display,
    {
        if range.contains(&value) {
            return Ok(value);
        }
        let (low, high) = range.into_inner();
        Err(Self(format!("{flag} must be between {low} and {high}, not {value}")))
    }

    /// Turns `seconds` into a duration, unless it is negative or longer than any trace.
    pub fn unless_seconds(flag: &str, seconds: f64) -> Result<Duration, Self> {
        Self::unless_in(flag, seconds, 0.0..=MAX_SPAN.as_secs_f64()).map(Duration::from_secs_f64)
    }
}
