//! Bounds the work and the growth of rewriting the schemas of a response format, or of all tools.

use std::cell::Cell;

use serde_json::Value;

const MAX_STEPS: usize = 2_000_000;
const MAX_GROWTH_BYTES: usize = 1 << 20;

/// Once either runs out, keywords stay as they are, and are refused if an answer can reach them.
pub(crate) struct Budget {
    steps: Cell<usize>,
    bytes: Cell<usize>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { steps: MAX_STEPS.into(), bytes: MAX_GROWTH_BYTES.into() }
    }
}

impl Budget {
    pub(super) fn spend(&self, steps: usize) -> Option<()> {
        self.steps.update(|left| left.saturating_sub(steps));
        (self.steps.get() > 0).then_some(())
    }

    /// What does not fit takes the room too, so that it is not measured again and again.
    pub(super) fn grow(&self, bytes: impl FnOnce() -> usize) -> Option<()> {
        self.bytes.update(|left| if left > 0 { left.saturating_sub(bytes()) } else { 0 });
        (self.bytes.get() > 0).then_some(())
    }

    pub(super) fn copy(&self, schema: &Value) -> Option<Value> {
        self.grow(|| schema.to_string().len()).map(|()| schema.clone())
    }

    /// Whether nothing so far was cut short.
    pub(super) fn check(&self) -> Option<()> {
        self.spend(0).and(self.grow(|| 0))
    }
}
