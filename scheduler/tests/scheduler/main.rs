//! Drives the scheduler against a toy model whose output depends on what its blocks really hold.

mod properties;
mod rig;
mod scenarios;
