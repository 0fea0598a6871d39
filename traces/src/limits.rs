//! The largest trace that is read or made.

use std::time::Duration;

/// The most tokens in one prompt or one answer.
pub const MAX_TOKENS: u32 = 1 << 24;

/// The most requests that scaling or synthesis will make.
pub const MAX_REQUESTS: usize = 50_000_000;

/// The most block ids, over all its requests, that a trace may be grown to.
pub const MAX_BLOCKS: usize = 500_000_000;

/// The longest that a trace may last: 100 years.
pub const MAX_SPAN: Duration = Duration::from_secs(100 * 365 * 86_400);
