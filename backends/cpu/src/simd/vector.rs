//! The vector operations that every instruction set provides, and the data that they take.

/// Floats in a vector, and so outputs in a panel of weights.
pub(crate) const LANES: usize = 16;

/// E4M3 is read by moving its bits into an `f16`, whose larger bias divides it by this.
pub(crate) const FP8_DIVISOR: f32 = 256.0;

/// The same for an `f32`.
pub(crate) const FP8_BITS_DIVISOR: f32 = (1_u128 << 120) as f32;

/// E2M1 is read as `2 * value + FP4_OFFSET`, a whole number that is never negative.
pub(crate) const FP4_OFFSET: i16 = 12;

/// That number for each E2M1 code.
pub(super) const FP4_TABLE: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// One vector's worth of floats, on a cache line of its own.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub(crate) [f32; LANES]);

/// Sixteen inputs of one token, rounded to bytes for a matmul with one NVFP4 block.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ByteBlock {
    pub(crate) values: [i8; 16],
    /// `-FP4_OFFSET` times the sum of the values, as [`Simd::correction`] gives it.
    pub(crate) correction: i32,
    pub(crate) scale: f32,
}

/// An instruction set. Having a value of the type proves that the machine supports it.
///
/// The methods are fast only where they are inlined into a closure given to
/// [`enable`](Self::enable).
pub(crate) trait Simd: Copy + Sync {
    /// Whether it has 32 registers that each hold a whole vector, and so room for wider tiles.
    const WIDE: bool = false;
    /// [`LANES`] floats.
    type Floats: Copy;
    /// One NVFP4 block of each of [`LANES`] outputs, unpacked.
    type Fp4: Copy;

    /// Runs `kernel`, compiled for this instruction set. Mark the closure `#[inline(always)]`.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Hints that `address`, which may be invalid, will be read soon.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn store(self, values: Self::Floats) -> [f32; LANES];
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn load_f16(self, codes: &[u8; 32]) -> Self::Floats;
    fn load_i8(self, codes: &[u8; 16]) -> Self::Floats;
    /// The first or second BF16 of each pair.
    fn load_bf16(self, pairs: &[u8; 64], second: bool) -> Self::Floats;
    /// The first or second E4M3 of each pair, over [`FP8_DIVISOR`].
    fn load_fp8(self, pairs: &[u8; 32], second: bool) -> Self::Floats;
    /// The same over [`FP8_BITS_DIVISOR`], so some are subnormal, and with the even lanes first.
    #[inline(always)]
    fn load_fp8_bits(self, pairs: &[u8; 32], second: bool) -> Self::Floats {
        let values = self.store(self.load_fp8(pairs, second));
        let parted = std::array::from_fn(|at| values[2 * at % LANES + 2 * at / LANES]);
        self.mul(self.load(&parted), self.splat(FP8_DIVISOR / FP8_BITS_DIVISOR))
    }
    /// Whether matmuls are faster with that than with [`load_fp8`](Self::load_fp8).
    fn prefers_fp8_bits(self) -> bool {
        false
    }
    /// E4M3 values that are not negative, over [`FP8_DIVISOR`].
    fn load_scales(self, codes: &[u8; 16]) -> Self::Floats;
    /// E8M0 values. The least, which is subnormal, is read as zero.
    fn load_powers(self, codes: &[u8; 16]) -> Self::Floats;
    /// Byte `64 h + 4 lane + i` holds weight `8 h + i` in its low nibble and `8 h + 4 + i` in its
    /// high.
    fn load_fp4(self, codes: &[u8; 128]) -> Self::Fp4;
    /// What `dot_fp4` starts its sums from: by default the first of two 16-bit halves.
    #[inline(always)]
    fn correction(self, value: i16) -> i32 {
        value.cast_unsigned().into()
    }
    /// Twice the dot product of each lane's weights with the block's values.
    fn dot_fp4(self, weights: &Self::Fp4, inputs: &ByteBlock) -> Self::Floats;
}
