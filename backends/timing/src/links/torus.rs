//! Where chips lie in a 3D torus of cubes, and the hops between them.
//!
//! Chips are numbered so that a run of 2^n forms a compact box: four are the 2 x 2 x 1 of a host,
//! and a cube's are consecutive.

/// The sides of the box that `chips` consecutive chips fill.
pub(crate) fn shape_of(chips: usize, side: usize) -> [usize; 3] {
    if chips < side.pow(3) {
        let bits = chips.next_power_of_two().ilog2();
        return [2, 1, 0].map(|offset| 1 << ((bits + offset) / 3));
    }
    // Optical switches join the cubes into the most even grid that their number allows.
    let cubes = chips.div_ceil(side.pow(3));
    let divisor = |n: usize, root: u32| {
        (1..=n).take_while(|d| d.pow(root) <= n).filter(|&d| n.is_multiple_of(d)).last()
    };
    let z = divisor(cubes, 3).unwrap_or(1);
    let y = divisor(cubes / z, 2).unwrap_or(1);
    [cubes / z / y, y, z].map(|len| len * side)
}

/// One link, out of the chip at `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hop {
    pub(super) from: [usize; 3],
    pub(super) axis: usize,
    pub(super) forward: bool,
    /// Whether it leaves a cube's face, and so passes an optical switch.
    pub(super) optical: bool,
}

/// The part of a pod that a deployment takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slice {
    side: usize,
    shape: [usize; 3],
}

impl Slice {
    pub(super) fn new(chips: usize, side: usize) -> Self {
        Self { side, shape: shape_of(chips, side) }
    }

    fn position(&self, chip: usize) -> [usize; 3] {
        let (cube, within) = (chip / self.side.pow(3), chip % self.side.pow(3));
        let [wide, deep, _] = self.shape.map(|len| len.div_ceil(self.side));
        let corner = [cube % wide, cube / wide % deep, cube / wide / deep];
        [0, 1, 2].map(|axis| {
            let bits = (0..self.side.ilog2() as usize).map(|b| (within >> (3 * b + axis) & 1) << b);
            corner[axis] * self.side + bits.sum::<usize>()
        })
    }

    /// The shortest way from one chip to another, one axis after the other.
    pub(super) fn path(&self, from: usize, to: usize) -> Vec<Hop> {
        let (mut at, to) = (self.position(from), self.position(to));
        let rings = self.shape.iter().all(|&len| len >= self.side);
        let mut hops = Vec::new();
        for (axis, len) in self.shape.into_iter().enumerate() {
            let ahead = (to[axis] + len - at[axis]) % len;
            let forward = if rings { 2 * ahead <= len } else { to[axis] > at[axis] };
            while at[axis] != to[axis] {
                let next = (at[axis] + if forward { 1 } else { len - 1 }) % len;
                let optical = (if forward { next } else { at[axis] }).is_multiple_of(self.side);
                hops.push(Hop { from: at, axis, forward, optical });
                at[axis] = next;
            }
        }
        hops
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_compact() {
        let shapes = [4, 8, 64, 128, 9216].map(|chips| shape_of(chips, 4));
        assert_eq!(shapes, [[2, 2, 1], [2, 2, 2], [4, 4, 4], [8, 4, 4], [24, 24, 16]]);
    }

    #[test]
    fn a_path_takes_the_short_way_round() {
        let cube = Slice::new(64, 4);
        assert_eq!((0..64).map(|to| cube.path(0, to).len()).max(), Some(6));
        // Chip 9 lies at the far end of the first row, which the switch joins to its near end.
        let back = Hop { from: [0, 0, 0], axis: 0, forward: false, optical: true };
        assert_eq!(cube.path(0, 9), [back]);
        assert_eq!(Slice::new(32, 4).path(0, 9).len(), 3);
        let pod = Slice::new(9216, 4);
        assert_eq!((0..9216).map(|to| pod.path(0, to).len()).max(), Some(12 + 12 + 8));
    }
}
