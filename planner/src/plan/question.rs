//! What a plan is asked to find.

use crate::PlannerError;
use crate::flags::Flags;

/// Whether workers prefill and decode alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// They do.
    One,
    /// Each does one of the two.
    Split,
}

/// What to plan.
#[derive(Clone, Debug)]
pub struct Question {
    /// The load, the goal, and whatever is decided already. `hardware` may be a list.
    pub flags: Flags,
    /// Only one pool or only split pools, in place of both.
    pub pools: Option<Pooling>,
    /// The most chips, spares included.
    pub max_chips: usize,
    /// About how many simulations each machine's search may take.
    pub simulations: Option<usize>,
}

impl Question {
    pub(super) fn pooling(&self) -> Result<Option<Pooling>, PlannerError> {
        let one = self.pools == Some(Pooling::One) || self.flags.has("workers");
        let split =
            self.pools == Some(Pooling::Split) || Flags::SPLIT.iter().any(|f| self.flags.has(f));
        match (one, split) {
            (true, true) => Err(PlannerError::Invalid(
                "the flags ask for one pool (--workers, --pools one) and for split pools at once"
                    .into(),
            )),
            _ => Ok(one.then_some(Pooling::One).or(split.then_some(Pooling::Split))),
        }
    }
}
