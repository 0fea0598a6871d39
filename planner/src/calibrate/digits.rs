//! Rounds a fitted figure to the digits that a profile keeps.

/// To three significant digits, which is more than any fit knows.
pub(super) fn rounded(value: f64) -> f64 {
    format!("{value:.2e}").parse().expect("a formatted number parses")
}
