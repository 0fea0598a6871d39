//! Puts a trace's load on a server, and reports what came of it.
//!
//! [`load`], [`schedule`], [`hints`], [`expected`], [`report`] and [`sweep`] have no clock and do
//! no network I/O, so a simulation can drive them in virtual time. [`replay`] drives them on the
//! wall clock, with [`prompt`] and [`client`].

pub mod client;
pub mod expected;
pub mod fetch;
pub mod hints;
pub mod load;
pub mod prompt;
pub mod replay;
pub mod report;
pub mod schedule;
pub mod sweep;
