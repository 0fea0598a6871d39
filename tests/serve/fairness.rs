//! One long or large request does not hold up the others.
