//! Quantizes with a sample of text: rounds by what the inputs are, and picks a format for each
//! product by how far it moves the model's predictions.

mod budget;
mod dense;
mod moments;
mod probe;
mod rounding;

use terrace_scheduler::TokenId;

use self::budget::{Offer, allocate};
use self::moments::Moments;
pub use self::probe::Probe;
use crate::eval::divergence;
use crate::export::{Rounded, Source};
use crate::quantize::nvfp4_scale;
use crate::{BackendError, Format, Matrix, Product, Result};

/// The longest sequence that calibration runs.
pub const CALIBRATION_WINDOW: usize = 512;
/// Sequences on which sensitivity is measured. Each is a quarter of a window.
const TRIALS: usize = 4;
/// The scale of each matrix adds less than this to NVFP4's 4.5 bits, which may be asked for.
const SLACK: f64 = 0.001;

/// How to calibrate.
#[derive(Clone, Copy, Debug)]
pub struct Calibration<'a> {
    /// The text.
    pub tokens: &'a [TokenId],
    /// About how many of them to use, in windows spread over the text.
    pub limit: usize,
    /// The most bits for each weight of the layers' matrices, scales included. With none, all
    /// get the same format.
    pub bits: Option<f64>,
}

/// A product in each format that it may get.
struct Candidate {
    layer: usize,
    product: Product,
    /// One for each offer, but for that of leaving it as it is.
    versions: Vec<Vec<Matrix<'static>>>,
    offers: Vec<Offer>,
}

impl Calibration<'_> {
    /// Checks what can be known before any work.
    pub fn check(&self, source: &Source) -> Result<()> {
        if !source.format.is_fp4() && source.format != Format::Fp8 {
            return Err(BackendError::new("calibration is for fp8, nvfp4 and mxfp4"));
        }
        if self.tokens.len() < CALIBRATION_WINDOW {
            return Err(BackendError(format!(
                "the calibration text has {} tokens; at least {CALIBRATION_WINDOW} are needed",
                self.tokens.len()
            )));
        }
        let (bytes, weights) = source.layer_size();
        let least = 8.0 * bytes as f64 / weights as f64;
        match self.bits.filter(|&bits| bits.is_nan() || bits < least - SLACK) {
            Some(bits) => Err(BackendError(format!(
                "--bits is {bits}, but {} alone takes {least:.3} bits a weight with its scales",
                source.format.name()
            ))),
            None => Ok(()),
        }
    }

    /// The windows whose inputs guide the rounding, and other text for the trials.
    fn sample(&self, context: usize) -> [Vec<&[TokenId]>; 2] {
        let length = CALIBRATION_WINDOW.min(context).max(4);
        let all: Vec<_> = self.tokens.chunks_exact(length).collect();
        let count = all.len().min(self.limit.div_ceil(length)).max(1);
        let mut windows: Vec<_> = (0..count).map(|index| all[index * all.len() / count]).collect();
        let trials = if self.bits.is_some() { TRIALS.min(count) } else { 0 };
        let cut = |trial: usize| {
            let window = &mut windows[trial * count / trials];
            window.split_off(..length / 4).expect("a window is whole")
        };
        let trials = (0..trials).map(cut).collect();
        [windows, trials]
    }

    /// Rounds every product of `source`, which `model` has loaded. `layer_done` reports progress.
    pub fn run(
        &self,
        source: &Source,
        model: &mut dyn Probe,
        mut layer_done: impl FnMut(),
    ) -> Result<Vec<Rounded<'static>>> {
        self.check(source)?;
        let shape = source.weights.shape();
        let [streams, trials] = self.sample(shape.max_context).map(|sequences| {
            sequences.into_iter().map(|tokens| model.embed(tokens)).collect::<Result<Vec<_>>>()
        });
        let (mut streams, mut trials) = (streams?, trials?);
        let exact = self.bits.map(|_| model.finish(0, None, &trials)).transpose()?;
        let mut formats = vec![source.format];
        formats.extend((self.bits.is_some() && source.format.is_fp4()).then_some(Format::Fp8));

        let mut candidates = Vec::new();
        for layer in 0..shape.layers {
            let widths = [shape.hidden, shape.q_width(), shape.hidden, shape.intermediate];
            let mut moments = widths.map(Moments::new);
            for stream in &mut streams {
                model.advance(layer, stream, &mut |product, x| moments[product as usize].add(x))?;
            }
            for (product, moments) in Product::ALL.into_iter().zip(moments) {
                let mut candidate = Candidate::new(source, layer, product, &moments, &formats)?;
                if let Some(exact) = &exact {
                    let trial = (product, &candidate.versions[0][..]);
                    let logits = model.finish(layer, Some(trial), &trials)?;
                    candidate.rescale(divergence(&logits, exact, shape.vocab));
                }
                candidates.push(candidate);
            }
            for stream in &mut trials {
                model.advance(layer, stream, &mut |_, _| {})?;
            }
            layer_done();
        }

        let budget = self.bits.unwrap_or(0.0) * source.layer_size().1 as f64 / 8.0;
        let offers: Vec<_> = candidates.iter().map(|candidate| candidate.offers.clone()).collect();
        let chosen = candidates.into_iter().zip(allocate(&offers, budget as usize));
        let rounded =
            chosen.map(|(Candidate { layer, product, versions, offers }, taken)| Rounded {
                layer,
                product,
                matrices: versions.into_iter().nth(taken),
                sensitivity: self.bits.map(|_| offers[0].divergence),
            });
        Ok(rounded.collect())
    }
}

impl Candidate {
    /// Its offers have the squared error of its outputs in place of a divergence.
    fn new(
        source: &Source,
        layer: usize,
        product: Product,
        moments: &Moments,
        formats: &[Format],
    ) -> Result<Self> {
        let originals = source.originals(layer, product)?;
        let scale = nvfp4_scale(&originals);
        let factor = moments.factor(formats[0].column_unit()).ok_or_else(|| {
            BackendError(format!("the activations of layer {layer} are not finite on this text"))
        })?;
        let bytes = |matrices: &[Matrix]| matrices.iter().map(Matrix::bytes).sum();
        let (mut versions, mut offers) = (Vec::new(), Vec::new());
        for &format in formats {
            let (matrices, errors): (Vec<_>, Vec<_>) = originals
                .iter()
                .map(|matrix| rounding::round(matrix, format, scale, &factor))
                .unzip();
            offers.push(Offer { bytes: bytes(&matrices), divergence: errors.iter().sum() });
            versions.push(matrices);
        }
        offers.push(Offer { bytes: bytes(&originals), divergence: 0.0 });
        source.weights.release_pages();
        Ok(Self { layer, product, versions, offers })
    }

    /// Takes the first offer's divergence as measured. Divergence grows with the squared error of
    /// the outputs, which gives the others.
    fn rescale(&mut self, measured: f64) {
        let gain = measured / self.offers[0].divergence.max(f64::MIN_POSITIVE);
        self.offers.iter_mut().for_each(|offer| offer.divergence *= gain);
    }
}
