//! A mixture of experts: routes each token, and runs each expert on the tokens that chose it.
//!
//! A token with one of its experts is a *slot*. Slots are sorted by expert, so that an expert's
//! weights are read once, and not at all if no token chose it.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::ops::Range;

use terrace_model::exp;
use terrace_model::sampler::maximum;
use terrace_spec::{Activation, Moe};

use crate::linear::{Finish, Packed, project};
use crate::simd::Simd;
use crate::threads::{Disjoint, Threads};

/// Tokens in one task that adds up their experts.
const SUM_ROWS: usize = 16;

thread_local! {
    /// The inputs of one expert's slots.
    static GATHERED: RefCell<Vec<f32>> = RefCell::default();
}

/// One of a token's experts.
#[derive(Clone, Copy)]
struct Route {
    expert: usize,
    weight: f32,
    slot: usize,
}

/// The routing and the results of the latest layer.
#[derive(Default)]
pub(crate) struct Experts {
    top_k: usize,
    /// By token, and then from its best expert down.
    routes: Vec<Route>,
    /// The slots of each expert.
    slots: Vec<Range<usize>>,
    /// The token of each slot.
    tokens: Vec<usize>,
    gated: Vec<f32>,
    outputs: Vec<f32>,
}

/// What [`Experts::run`] multiplies.
pub(crate) struct ExpertWeights<'a> {
    pub(crate) spec: Moe,
    pub(crate) activation: Activation,
    pub(crate) gate_up: &'a [Packed],
    pub(crate) gate_up_bias: Option<&'a [f32]>,
    pub(crate) down: &'a [Packed],
    pub(crate) down_bias: Option<&'a [f32]>,
    /// Applied to the inputs of the down projections.
    pub(crate) round: fn(&mut [f32]),
}

impl Experts {
    /// Chooses each token's experts from its row of the router's logits, which it overwrites. `scales`
    /// multiply their weights.
    pub(crate) fn route(&mut self, spec: Moe, scales: Option<&[f32]>, logits: &mut [f32]) {
        self.top_k = spec.top_k;
        self.routes.clear();
        let mut counts = vec![0; spec.experts];
        for weights in logits.chunks_mut(spec.experts) {
            let best = maximum(weights);
            weights.iter_mut().for_each(|logit| *logit = exp(*logit - best).max(0.0));
            let (first, all) = (self.routes.len(), weights.iter().sum());
            for _ in 0..spec.top_k {
                let better =
                    |best: usize, next| if weights[next] > weights[best] { next } else { best };
                let expert = (1..spec.experts).fold(0, better);
                let weight = std::mem::replace(&mut weights[expert], -1.0);
                self.routes.push(Route { expert, weight, slot: counts[expert] });
                counts[expert] += 1;
            }
            let routes = &mut self.routes[first..];
            let total: f32 =
                if spec.renormalize { routes.iter().map(|r| r.weight).sum() } else { all };
            for route in routes {
                route.weight =
                    route.weight / total * scales.map_or(1.0, |scales| scales[route.expert]);
            }
        }
        let mut end = 0;
        self.slots.clear();
        self.slots.extend(counts.into_iter().map(|count| {
            end += count;
            end - count..end
        }));
        self.tokens.resize(self.routes.len(), 0);
        for (index, route) in self.routes.iter_mut().enumerate() {
            route.slot += self.slots[route.expert].start;
            self.tokens[route.slot] = index / spec.top_k;
        }
    }

    /// Runs the experts on `x`, whose rows were routed.
    pub(crate) fn run<S: Simd>(
        &mut self,
        simd: S,
        threads: &Threads,
        x: &[f32],
        weights: ExpertWeights,
    ) {
        let Self { slots, tokens, gated, outputs, .. } = self;
        let (hidden, inner) = (x.len() * self.top_k / tokens.len(), weights.spec.intermediate);
        for (buffer, width) in [(&mut *gated, inner), (&mut *outputs, hidden)] {
            buffer.resize(buffer.len().max(tokens.len() * width), 0.0);
        }
        let (gated, outputs) = (Disjoint::new(gated), Disjoint::new(outputs));
        let run = |expert: usize, threads: &Threads| {
            let Range { start, end } = slots[expert];
            // SAFETY: each expert is run once, and has its slots to itself.
            let (gated, outputs) = unsafe {
                (
                    gated.slice(start * inner..end * inner),
                    outputs.slice(start * hidden..end * hidden),
                )
            };
            GATHERED.with_borrow_mut(|inputs| {
                inputs.clear();
                tokens[start..end]
                    .iter()
                    .for_each(|token| inputs.extend(&x[token * hidden..][..hidden]));
                project(
                    simd,
                    threads,
                    inputs,
                    &weights.gate_up[2 * expert..][..2],
                    weights.gate_up_bias.map(|all| &all[2 * inner * expert..][..2 * inner]),
                    Finish::Gate(weights.activation),
                    gated,
                );
            });
            (weights.round)(gated);
            let bias = weights.down_bias.map(|all| &all[hidden * expert..][..hidden]);
            project(
                simd,
                threads,
                gated,
                &weights.down[expert..][..1],
                bias,
                Finish::Store,
                outputs,
            );
        };

        let mut used: Vec<_> = (0..slots.len()).filter(|&it| !slots[it].is_empty()).collect();
        if used.len() < 2 * threads.count() {
            return used.into_iter().for_each(|expert| run(expert, threads));
        }
        // A thread that has an expert to itself never waits for another. Each starts on busy ones, so
        // that the last to finish are short.
        used.sort_by_key(|&expert| Reverse(slots[expert].len()));
        let dealt =
            (0..threads.count()).flat_map(|first| used[first..].iter().step_by(threads.count()));
        let dealt: Vec<_> = dealt.copied().collect();
        threads.run(dealt.len(), |task| run(dealt[task], &Threads::caller_only()));
    }

    /// Adds the results to `x`, in an order that does not depend on the batch.
    pub(crate) fn add_to(&self, threads: &Threads, x: &mut [f32]) {
        let hidden = x.len() * self.top_k / self.routes.len();
        threads.chunks(x, SUM_ROWS * hidden, |task, x| {
            let routes = self.routes[task * SUM_ROWS * self.top_k..].chunks(self.top_k);
            for (x, routes) in x.chunks_mut(hidden).zip(routes) {
                for &Route { weight, slot, .. } in routes {
                    x.iter_mut()
                        .zip(&self.outputs[slot * hidden..])
                        .for_each(|(x, y)| *x += weight * y);
                }
            }
        });
    }

    /// Each expert that was used, with the inputs of its down projection, which are `width` wide.
    pub(crate) fn down_inputs(&self, width: usize) -> impl Iterator<Item = (usize, &[f32])> {
        let used = self.slots.iter().enumerate().filter(|(_, slots)| !slots.is_empty());
        used.map(move |(expert, slots)| {
            (expert, &self.gated[slots.start * width..slots.end * width])
        })
    }
}
