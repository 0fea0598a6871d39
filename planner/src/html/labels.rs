//! Where the words beside the points of a chart go, so that they can be read.

/// A place in pixels, from the top left.
pub(super) type Pixel = (i32, i32);

/// How far words stand off their point, and the radius that a point is given.
const GAP: i32 = 6;

/// A box, by its top left corner and its size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frame(pub(super) Pixel, pub(super) Pixel);

impl Frame {
    fn overlaps(&self, &Self((x, y), (width, height)): &Self) -> bool {
        let Self((left, top), (across, down)) = *self;
        left < x + width && x < left + across && top < y + height && y < top + down
    }

    fn holds(&self, &Self((x, y), (width, height)): &Self) -> bool {
        let Self((left, top), (across, down)) = *self;
        left <= x && x + width <= left + across && top <= y && y + height <= top + down
    }
}

/// The offset from its point of each label's top left corner, for labels given as a point and a
/// size. A label stays inside `chart` and off those before it, or is left out. It covers one of
/// the `dots` only if it must.
pub(super) fn arrange(labels: &[Frame], dots: &[Pixel], chart: Frame) -> Vec<Option<Pixel>> {
    let dot = |&(x, y): &Pixel| Frame((x - GAP, y - GAP), (2 * GAP, 2 * GAP));
    let mut taken: Vec<Frame> = Vec::new();
    let place = |&Frame((x, y), (width, height)): &Frame| {
        let (before, above) = (-GAP - width, -GAP - height);
        let corners = [(GAP, above), (before, GAP), (before, above), (GAP, GAP)];
        let (offset, frame) = corners
            .map(|(across, down)| ((across, down), Frame((x + across, y + down), (width, height))))
            .into_iter()
            .filter(|(_, frame)| chart.holds(frame) && !taken.iter().any(|t| t.overlaps(frame)))
            .min_by_key(|(_, frame)| dots.iter().any(|at| dot(at).overlaps(frame)))?;
        taken.push(frame);
        Some(offset)
    };
    labels.iter().map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHART: Frame = Frame((0, 0), (400, 300));

    #[test]
    fn labels_of_one_point_take_its_corners_and_the_rest_are_left_out() {
        let offsets = arrange(&[Frame((200, 100), (20, 10)); 5], &[(200, 100)], CHART);
        assert_eq!(offsets, [Some((6, -16)), Some((-26, 6)), Some((-26, -16)), Some((6, 6)), None]);
    }

    #[test]
    fn a_label_avoids_dots_and_edges() {
        let labels = [Frame((200, 100), (20, 10)), Frame((395, 295), (20, 10))];
        assert_eq!(arrange(&labels, &[(215, 90)], CHART), [Some((-26, 6)), Some((-26, -16))]);
    }
}
