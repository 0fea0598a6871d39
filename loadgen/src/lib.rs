//! Puts a trace's load on a server, and reports what came of it.
//!
//! A [`load`] makes a [`workload`] of a trace, and a [`driver`] takes that through a run to its
//! [`report`]. These have no clock and do no network I/O, so a simulation runs them in virtual time.
//! [`replay`] runs them on the wall clock, with [`prompt`] and [`client`]. [`stages`] and [`sweep`]
//! judge several runs.

pub mod block_hashes;
pub mod client;
pub mod driver;
pub mod expected;
pub mod fetch;
mod hints;
pub mod load;
pub mod prompt;
pub mod replay;
pub mod report;
mod schedule;
pub mod stages;
pub mod sweep;
pub mod timetable;
mod turns;
pub mod window;
pub mod workload;
