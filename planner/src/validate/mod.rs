//! Predicts end-to-end rows by simulating them, and says how far off the predictions are.

mod case;
mod precision;
mod rows;
mod run;
mod score;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rayon::prelude::*;
use serde::Serialize;

pub(crate) use case::Case;
pub use case::{Effort, Library};
pub use rows::{COLUMNS, Figures, Row, Setup, Stated, Workers, read_rows};
pub use score::{Errors, Score, Scores};

/// The version of [`Validation`]. Keys may be added without changing it.
pub const VERSION: u32 = 1;

/// What became of one row.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Prediction {
    /// It was simulated.
    Made(Figures),
    /// It cannot be.
    Skipped {
        /// Why not.
        skipped: String,
    },
}

/// The predictions for a table, and their errors.
#[derive(Clone, Debug, Serialize)]
pub struct Validation {
    /// The [`VERSION`] that wrote it.
    pub version: u32,
    /// One for each row, in order.
    pub rows: Vec<Prediction>,
    /// The errors of the rows that have measurements.
    pub summary: Summary,
}

/// The errors of a table.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The errors of the rows that were predicted.
    #[serde(flatten)]
    pub scores: Scores,
    /// The other rows, by reason.
    pub skipped: BTreeMap<String, usize>,
    /// The stacks that rows name and that no run was fitted for. They are predicted as a typical one.
    pub unknown_stacks: BTreeSet<String>,
    /// The text form lists a short table row by row.
    #[serde(skip)]
    listing: Vec<(u64, Figures)>,
}

/// Simulates each distinct set-up once, on all cores, and tells `progress` of each row that is done.
pub fn validate(rows: &[Row], library: &Library, progress: &(dyn Fn(u64) + Sync)) -> Validation {
    let mut repeats = BTreeMap::<_, u64>::new();
    rows.iter().for_each(|row| *repeats.entry(&row.setup).or_default() += 1);
    let predict = |(setup, repeats)| {
        let made = Case::new(setup, library).and_then(|case| case.run(&mut ()));
        progress(repeats);
        (setup, made.map_or_else(|skipped| Prediction::Skipped { skipped }, Prediction::Made))
    };
    let predictions: BTreeMap<_, _> = repeats.into_par_iter().map(predict).collect();
    let (mut made, mut skipped) = (Vec::new(), BTreeMap::new());
    for row in rows {
        match &predictions[&row.setup] {
            Prediction::Made(figures) => made.push((row, *figures)),
            Prediction::Skipped { skipped: reason } => {
                *skipped.entry(reason.clone()).or_default() += 1
            }
        }
    }
    let is_unknown = |setup: &&Setup| {
        let mut fitted = library.profile(setup).into_iter().flat_map(|profile| &profile.software);
        !setup.stack.is_empty() && fitted.all(|one| one.when.stack.as_ref() != Some(&setup.stack))
    };
    let setups = made.iter().map(|(row, _)| &row.setup);
    let unknown_stacks = setups.filter(is_unknown).map(|setup| setup.stack.clone()).collect();
    let listing = rows.iter().map(|row| (row.line, row.measured)).collect();
    Validation {
        version: VERSION,
        rows: rows.iter().map(|row| predictions[&row.setup].clone()).collect(),
        summary: Summary { scores: Scores::of(&made, library), skipped, unknown_stacks, listing },
    }
}

impl fmt::Display for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LISTED: usize = 50;
        let Summary { scores, skipped, listing, .. } = &self.summary;
        if self.rows.len() <= LISTED {
            writeln!(
                f,
                " Line   TTFT ms  measured   TPOT ms  measured  Tokens/s a chip  measured"
            )?;
            for (prediction, (line, real)) in self.rows.iter().zip(listing) {
                if let Prediction::Made(made) = prediction {
                    let cells = [
                        made.ttft_ms,
                        real.ttft_ms,
                        made.tpot_ms,
                        real.tpot_ms,
                        made.out_tok_s_chip,
                        real.out_tok_s_chip,
                    ];
                    let [a, b, c, d, e, g] =
                        cells.map(|cell| cell.map_or("-".into(), |value| format!("{value:.1}")));
                    writeln!(f, "{line:>5}{a:>10}{b:>10}{c:>10}{d:>10}{e:>17}{g:>10}")?;
                }
            }
            writeln!(f)?;
        }
        write!(f, "{scores}")?;
        skipped.iter().try_for_each(|(reason, rows)| {
            write!(f, "\nSkipped {rows}: {}", reason.replace(char::is_control, " "))
        })
    }
}
