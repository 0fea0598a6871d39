//! The cluster in virtual time, and the fit that ties it to measurements.
//!
//! [`sim`] drives the server's own core with the timing model in place of kernels. [`validate`]
//! predicts measured rows with it, and [`calibrate`] fits profiles to kernel tables and to such rows.

pub mod calibrate;
pub mod sim;
pub mod validate;

/// Why a simulation or a fit could not be done.
#[derive(Debug, thiserror::Error)]
pub enum PlannerError {
    /// The deployment cannot run.
    #[error(transparent)]
    Timing(#[from] terrace_timing::TimingError),
    /// A table cannot be read.
    #[error(transparent)]
    Read(#[from] terrace_traces::read::ReadError),
    /// A load makes no sense.
    #[error(transparent)]
    Load(#[from] terrace_traces::Invalid),
    /// Anything else, in words.
    #[error("{0}")]
    Invalid(String),
}
