//! Lets a `vllm serve` command line run as `terrace serve`.

mod args;
pub(crate) mod refused;
mod spelling;

pub(crate) use self::args::VllmArgs;
pub(crate) use self::spelling::respell;
