//! Drives the scheduler against a toy model whose output depends on what its blocks really hold.

mod faults;
mod guided;
mod handoff;
mod leaps;
mod leases;
mod pace;
mod passing;
mod prefetch;
mod properties;
mod rig;
mod scenarios;
mod tiers;
mod toy;
