//! Spends a budget of bytes where it removes the most divergence.

/// One way to store a projection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    pub(super) bytes: usize,
    pub(super) divergence: f64,
}

/// The index of the offer to take for each projection. Each projection's offers start with its smallest,
/// which is taken even if the budget does not cover it.
pub(super) fn allocate(projections: &[Vec<Offer>], budget: usize) -> Vec<usize> {
    let mut taken = vec![0; projections.len()];
    let mut left = budget.saturating_sub(projections.iter().map(|offers| offers[0].bytes).sum());
    loop {
        let moves =
            projections.iter().zip(&taken).enumerate().flat_map(|(projection, (offers, &now))| {
                (now + 1..offers.len()).map(move |next| {
                    let price = offers[next].bytes.saturating_sub(offers[now].bytes);
                    let gain = offers[now].divergence - offers[next].divergence;
                    (projection, next, price, gain / price.max(1) as f64)
                })
            });
        let worthwhile = moves.filter(|&(_, _, price, worth)| price <= left && worth > 0.0);
        let Some((projection, next, price, _)) = worthwhile.max_by(|a, b| a.3.total_cmp(&b.3))
        else {
            return taken;
        };
        taken[projection] = next;
        left -= price;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_to_the_most_divergence_for_each_and_never_over_the_budget() {
        let projection = |size: usize, divergence: f64| {
            let offers = [(size, divergence), (2 * size, divergence / 16.0), (4 * size, 0.0)];
            offers.map(|(bytes, divergence)| Offer { bytes, divergence }).to_vec()
        };
        let projections = [projection(10, 1.0), projection(100, 5.0), projection(10, 100.0)];
        let cases = [
            (120, [0, 0, 0]),
            (130, [0, 0, 1]),
            (150, [0, 0, 2]),
            (160, [1, 0, 2]),
            (260, [1, 1, 2]),
            (1000, [2, 2, 2]),
        ];
        for (budget, taken) in cases {
            assert_eq!(allocate(&projections, budget), taken, "{budget}");
        }
    }
}
