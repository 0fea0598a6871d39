//! Drives the scheduler against a toy model whose output depends on what its blocks really hold.

mod eviction;
mod fast_forward;
mod faults;
mod handoff;
mod hybrid;
mod journal;
mod leases;
mod pace;
mod passing;
mod payoff;
mod prefetch;
mod properties;
mod rig;
mod room;
mod scenarios;
mod speculation;
mod structured_output;
mod tiers;
mod toy;
