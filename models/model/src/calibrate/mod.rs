//! Quantizes with a sample of text: rounds by what the inputs are, and picks a format for each
//! projection by how far it moves the model's predictions.

mod budget;
mod dense;
mod moments;
mod probe;
mod rounding;

use terrace_scheduler::TokenId;

use self::budget::{Offer, allocate};
use self::moments::Moments;
pub use self::probe::{Probe, Stream};
use crate::eval::divergence;
use crate::export::{Rounded, Source};
use crate::modules::Module;
use crate::quantize::nvfp4_scale;
use crate::weights::split;
use crate::{BackendError, Format, Matrix, Projection, Result};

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

/// A projection in each format that it may get.
struct Candidate {
    layer: usize,
    projection: Projection,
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

    /// Rounds every projection of `source`, which `model` has loaded. `layer_done` reports progress.
    pub fn run(
        &self,
        source: &Source,
        model: &mut dyn Probe,
        mut layer_done: impl FnMut(),
    ) -> Result<Vec<Rounded<'static>>> {
        self.check(source)?;
        let (spec, modules) = (source.weights.spec(), source.weights.modules());
        let [streams, trials] = self.sample(spec.max_context).map(|sequences| {
            sequences.into_iter().map(|tokens| model.embed(tokens)).collect::<Result<Vec<_>>>()
        });
        let (mut streams, mut trials) = (streams?, trials?);
        let exact = self.bits.map(|_| model.finish(0, None, &trials)).transpose()?;
        let mut formats = vec![source.format];
        formats.extend((self.bits.is_some() && source.format.is_fp4()).then_some(Format::Fp8));

        let mut candidates = Vec::new();
        for layer in 0..spec.layers.len() {
            let projections = modules.projections_of(layer);
            let new_moments = |&projection: &Projection| {
                // All experts read the same stream, and all its tokens say more than the few of one.
                let routed = spec.moe().filter(|_| projection == Projection::ExpertsDown);
                let width = modules.of_projection(layer, projection)[0].cols;
                (0..routed.map_or(1, |moe| moe.experts)).map(|_| Moments::new(width)).collect()
            };
            let mut moments: Vec<Vec<_>> = projections.iter().map(new_moments).collect();
            for stream in &mut streams {
                model.advance(layer, stream, &mut |projection, expert, x| {
                    let index = projections.iter().position(|&it| it == projection);
                    moments[index.expect("the layer has it")][expert].add(x);
                })?;
            }
            for (projection, moments) in projections.into_iter().zip(moments) {
                let modules = modules.of_projection(layer, projection);
                let mut candidate =
                    Candidate::new(source, (layer, projection), &modules, &moments, &formats)?;
                if let Some(exact) = &exact {
                    let mut trial = split(&modules, &candidate.versions[0]);
                    let beside = source.weights.modules().beside(layer, projection);
                    trial.extend(source.weights.matrices(&beside)?);
                    let logits = model.finish(layer, Some((projection, &trial)), &trials)?;
                    candidate.rescale(divergence(&logits, exact, spec.vocab));
                }
                candidates.push(candidate);
            }
            for stream in &mut trials {
                model.advance(layer, stream, &mut |_, _, _| {})?;
            }
            layer_done();
        }

        let budget = self.bits.unwrap_or(0.0) * source.layer_size().1 as f64 / 8.0;
        let offers: Vec<_> = candidates.iter().map(|candidate| candidate.offers.clone()).collect();
        let chosen = candidates.into_iter().zip(allocate(&offers, budget as usize));
        let rounded =
            chosen.map(|(Candidate { layer, projection, versions, offers }, taken)| Rounded {
                layer,
                projection,
                matrices: versions.into_iter().nth(taken),
                sensitivity: self.bits.map(|_| offers[0].divergence),
            });
        Ok(rounded.collect())
    }
}

impl Candidate {
    /// `moments` are those of all its matrices, or of each. Its offers have the squared error of its
    /// outputs in place of a divergence.
    fn new(
        source: &Source,
        (layer, projection): (usize, Projection),
        modules: &[Module],
        moments: &[Moments],
        formats: &[Format],
    ) -> Result<Self> {
        let originals = source.originals(modules)?;
        let scale = nvfp4_scale(&originals);
        let factors: Option<Vec<_>> =
            moments.iter().map(|moments| moments.factor(formats[0].column_unit())).collect();
        let factors = factors.ok_or_else(|| {
            BackendError(format!("the activations of layer {layer} are not finite on this text"))
        })?;
        let bytes = |matrices: &[Matrix]| matrices.iter().map(Matrix::bytes).sum();
        let (mut versions, mut offers) = (Vec::new(), Vec::new());
        for &format in formats {
            let (parts, errors): (Vec<_>, Vec<_>) = split(modules, &originals)
                .iter()
                .zip(factors.iter().cycle())
                .map(|(matrix, factor)| rounding::round(matrix, format, scale, factor))
                .unzip();
            let matrices: Vec<_> = parts.chunks(modules[0].parts).map(Matrix::join).collect();
            offers.push(Offer { bytes: bytes(&matrices), divergence: errors.iter().sum() });
            versions.push(matrices);
        }
        offers.push(Offer { bytes: bytes(&originals), divergence: 0.0 });
        source.weights.release_pages();
        Ok(Self { layer, projection, versions, offers })
    }

    /// Takes the first offer's divergence as measured. Divergence grows with the squared error of
    /// the outputs, which gives the others.
    fn rescale(&mut self, measured: f64) {
        let gain = measured / self.offers[0].divergence.max(f64::MIN_POSITIVE);
        self.offers.iter_mut().for_each(|offer| offer.divergence *= gain);
    }
}
