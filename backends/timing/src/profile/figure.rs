//! A number, and how it is known.

use serde::{Deserialize, Serialize};

/// How a figure is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// Someone measured it on this machine, or it was fitted to such measurements.
    Measured,
    /// Its maker claims it.
    Datasheet,
    /// It is a guess, or comes from another machine.
    Assumed,
}

/// A number with its source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Figure {
    /// The number, in the unit that its key names.
    pub value: f64,
    /// How it is known.
    pub basis: Basis,
    /// Where it comes from.
    pub source: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a figure: { value = ..., basis = ..., source = ... }")]
struct Unchecked {
    value: f64,
    basis: Basis,
    source: String,
}

impl TryFrom<Unchecked> for Figure {
    type Error = String;

    fn try_from(Unchecked { value, basis, source }: Unchecked) -> Result<Self, String> {
        if !(1e-3..=1e7).contains(&value) {
            return Err(format!("the value is {value}; it must be from 0.001 to 10 million"));
        }
        Ok(Self { value, basis, source })
    }
}

impl Figure {
    /// The value as a count of things, at least one.
    pub fn count(&self) -> usize {
        (self.value.round() as usize).max(1)
    }

    /// A value in GB or GB/s, as bytes or bytes a second.
    pub fn giga(&self) -> f64 {
        self.value * 1e9
    }

    /// A value in microseconds, as seconds.
    pub fn micro(&self) -> f64 {
        self.value * 1e-6
    }
}
