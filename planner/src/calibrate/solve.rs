//! Robust least squares with a normal prior on each parameter.
//!
//! An observation depends on a few *slots*, each of which is a sum of parameters. That keeps the
//! Jacobian sparse, so the Gauss-Newton steps are solved by conjugate gradients.

const MAX_ROUNDS: usize = 30;
const MAX_GRADIENT_STEPS: usize = 50;
/// A round that lowers the loss by less than this share is the last.
const CONVERGED: f64 = 5e-4;

/// One measurement.
pub(super) trait Observation {
    /// Each slot, and a parameter that is added to it.
    fn terms(&self) -> &[(usize, usize)];

    /// The log of the prediction over the measurement.
    fn error(&self, slots: &[f64]) -> f64;

    /// The error that is usual for it, and how much it counts.
    fn scale_and_weight(&self) -> (f64, f64);
}

/// The loss is that of a Student's t with this many degrees of freedom: a run with a fault, of which
/// published tables have some, hardly pulls at all.
const FREEDOM: f64 = 3.0;

/// The most probable parameters, if each is normal around zero with its own spread.
pub(super) fn solve<O: Observation>(observations: &[O], slots: usize, spreads: &[f64]) -> Vec<f64> {
    let mut x = vec![0.0; spreads.len()];
    for round in 0..MAX_ROUNDS {
        // Far from the answer every error looks like a fault, so the scales start wide.
        let widen = 1.0 + 8.0 * 0.4_f64.powi(round as i32) * f64::from(round < 4);
        let before = loss(observations, slots, spreads, &x, widen);
        let step = Linear::at(observations, slots, &x, widen).step(spreads, &x);
        let tries = (0..8).map(|halvings| {
            let next: Vec<_> =
                x.iter().zip(&step).map(|(x, s)| x + s / f64::from(1 << halvings)).collect();
            (loss(observations, slots, spreads, &next, widen), next)
        });
        let better = tries.into_iter().find(|(after, _)| *after < before);
        let gain = better.as_ref().map_or(0.0, |(after, _)| before - after);
        x = better.map_or(x, |(_, next)| next);
        if widen == 1.0 && gain <= CONVERGED * before {
            break;
        }
    }
    x
}

/// The slots of an observation under the parameters `x`.
pub(super) fn fill(slots: &mut [f64], terms: &[(usize, usize)], x: &[f64]) {
    slots.fill(0.0);
    terms.iter().for_each(|&(slot, parameter)| slots[slot] += x[parameter]);
}

fn loss<O: Observation>(
    observations: &[O],
    slots: usize,
    spreads: &[f64],
    x: &[f64],
    widen: f64,
) -> f64 {
    let mut values = vec![0.0; slots];
    let misfit = observations.iter().map(|observation| {
        fill(&mut values, observation.terms(), x);
        let (scale, weight) = observation.scale_and_weight();
        let z = observation.error(&values) / (scale * widen);
        weight * (FREEDOM + 1.0) * (z * z / FREEDOM).ln_1p()
    });
    misfit.sum::<f64>() + x.iter().zip(spreads).map(|(x, spread)| (x / spread).powi(2)).sum::<f64>()
}

/// The weighted errors and their derivatives at one point.
struct Linear {
    /// Each observation's error, and where its derivatives end.
    rows: Vec<(f64, usize)>,
    derivatives: Vec<(usize, f64)>,
}

impl Linear {
    fn at<O: Observation>(observations: &[O], slots: usize, x: &[f64], widen: f64) -> Self {
        const NUDGE: f64 = 1e-6;
        let (mut values, mut slopes) = (vec![0.0; slots], vec![0.0; slots]);
        let mut linear = Self { rows: Vec::new(), derivatives: Vec::new() };
        for observation in observations {
            fill(&mut values, observation.terms(), x);
            let error = observation.error(&values);
            for slot in 0..slots {
                values[slot] += NUDGE;
                slopes[slot] = (observation.error(&values) - error) / NUDGE;
                values[slot] -= NUDGE;
            }
            let (scale, weight) = observation.scale_and_weight();
            let root = (weight * (FREEDOM + 1.0)
                / (FREEDOM * (scale * widen).powi(2) + error * error))
                .sqrt();
            let terms = observation.terms().iter().filter(|&&(slot, _)| slopes[slot].abs() > 1e-5);
            linear
                .derivatives
                .extend(terms.map(|&(slot, parameter)| (parameter, root * slopes[slot])));
            linear.rows.push((root * error, linear.derivatives.len()));
        }
        linear
    }

    /// The transposed Jacobian times the vector that `entry` gives for each row.
    fn gather(&self, len: usize, entry: impl Fn(f64, &[(usize, f64)]) -> f64) -> Vec<f64> {
        let (mut sums, mut start) = (vec![0.0; len], 0);
        for &(error, end) in &self.rows {
            let row = &self.derivatives[std::mem::replace(&mut start, end)..end];
            let value = entry(error, row);
            row.iter().for_each(|&(parameter, slope)| sums[parameter] += slope * value);
        }
        sums
    }

    /// Solves the normal equations, preconditioned by their diagonal.
    fn step(&self, spreads: &[f64], x: &[f64]) -> Vec<f64> {
        let len = x.len();
        let prior: Vec<_> = spreads.iter().map(|spread| spread.powi(-2)).collect();
        let mut diagonal = prior.clone();
        self.derivatives
            .iter()
            .for_each(|&(parameter, slope)| diagonal[parameter] += slope * slope);
        let mut left = self.gather(len, |error, _| -error);
        (0..len).for_each(|i| left[i] -= prior[i] * x[i]);
        let size = |left: &[f64]| left.iter().zip(&diagonal).map(|(r, d)| r * r / d).sum::<f64>();
        let (mut step, mut direction) = (vec![0.0; len], vec![0.0; len]);
        let (first, mut last) = (size(&left), f64::INFINITY);
        for _ in 0..MAX_GRADIENT_STEPS {
            let now = size(&left);
            if now <= 1e-4 * first {
                break;
            }
            (0..len).for_each(|i| direction[i] = left[i] / diagonal[i] + now / last * direction[i]);
            let mut bent =
                self.gather(len, |_, row| row.iter().map(|&(i, slope)| slope * direction[i]).sum());
            (0..len).for_each(|i| bent[i] += prior[i] * direction[i]);
            let length = now / bent.iter().zip(&direction).map(|(a, b)| a * b).sum::<f64>();
            for i in 0..len {
                step[i] += length * direction[i];
                left[i] -= length * bent[i];
            }
            last = now;
        }
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Point(f64, f64);

    impl Observation for Point {
        fn terms(&self) -> &[(usize, usize)] {
            &[(0, 0), (1, 1)]
        }

        fn error(&self, slots: &[f64]) -> f64 {
            ((slots[0].exp() + slots[1].exp() * self.0) / self.1).ln()
        }

        fn scale_and_weight(&self) -> (f64, f64) {
            (0.05, 1.0)
        }
    }

    #[test]
    fn a_line_is_found_despite_a_wild_point_and_an_unseen_parameter_keeps_its_prior() {
        let mut points: Vec<_> = (0..20).map(f64::from).map(|x| Point(x, 7.0 + 3.0 * x)).collect();
        points[5].1 *= 10.0;
        let x = solve(&points, 2, &[5.0; 3]);
        assert!((x[0].exp() - 7.0).abs() < 0.1 && (x[1].exp() - 3.0).abs() < 0.03, "{x:?}");
        assert_eq!(x[2], 0.0);
    }
}
