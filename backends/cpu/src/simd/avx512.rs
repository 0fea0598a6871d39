//! The vector operations with AVX-512 and its integer dot products. A vector is one register.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Avx2;
use super::vector::{ByteBlock, FP4_TABLE, LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let supported = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| supported).map(Self)
    }
}

/// Uses intrinsics that touch no memory, in a method of [`Avx512`].
macro_rules! avx512 {
    ($($body:tt)*) => {
        // SAFETY: an `Avx512` exists only after `detect` found the instructions.
        unsafe { $($body)* }
    };
}

/// Views a value as another of the same size, for the registers that `bytemuck` does not know.
macro_rules! recast {
    ($value:expr, $from:ty => $to:ty) => {
        // SAFETY: both types are plain bits, and the compiler checks their sizes.
        unsafe { std::mem::transmute::<$from, $to>($value) }
    };
}

impl Simd for Avx512 {
    const WIDE: bool = true;
    type Floats = __m512;
    /// By four inputs.
    type Fp4 = [__m512i; 4];

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx512!(enabled(kernel))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        avx512!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        recast!(*values, [f32; LANES] => __m512)
    }

    #[inline(always)]
    fn store(self, values: __m512) -> [f32; LANES] {
        recast!(values, __m512 => [f32; LANES])
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        avx512!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        avx512!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn load_f16(self, codes: &[u8; 32]) -> __m512 {
        avx512!(_mm512_cvtph_ps(cast(*codes)))
    }

    #[inline(always)]
    fn load_i8(self, codes: &[u8; 16]) -> __m512 {
        avx512!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*codes))))
    }

    #[inline(always)]
    fn load_bf16(self, pairs: &[u8; 64], second: bool) -> __m512 {
        let pairs = recast!(*pairs, [u8; 64] => __m512i);
        avx512! {
            _mm512_castsi512_ps(match second {
                true => _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)),
                false => _mm512_slli_epi32::<16>(pairs),
            })
        }
    }

    #[inline(always)]
    fn load_fp8(self, pairs: &[u8; 32], second: bool) -> __m512 {
        avx512!(_mm512_cvtph_ps(self.0.fp8_as_f16(pairs, second)))
    }

    #[inline(always)]
    fn load_scales(self, codes: &[u8; 16]) -> __m512 {
        avx512!(_mm512_cvtph_ps(self.0.scales_as_f16(codes)))
    }

    #[inline(always)]
    fn load_powers(self, codes: &[u8; 16]) -> __m512 {
        avx512!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(cast(*codes)))))
    }

    #[inline(always)]
    fn load_fp4(self, codes: &[u8; 128]) -> Self::Fp4 {
        let [first, second] = recast!(*codes, [u8; 128] => [__m512i; 2]);
        avx512! {
            let (table, nibble) = (_mm512_broadcast_i32x4(cast(FP4_TABLE)), _mm512_set1_epi8(15));
            let mut quads = [first, _mm512_srli_epi16::<4>(first), second, _mm512_srli_epi16::<4>(second)];
            for quad in &mut quads {
                *quad = _mm512_shuffle_epi8(table, _mm512_and_si512(*quad, nibble));
            }
            quads
        }
    }

    #[inline(always)]
    fn correction(self, value: i16) -> i32 {
        value.into()
    }

    #[inline(always)]
    fn dot_fp4(self, weights: &Self::Fp4, inputs: &ByteBlock) -> __m512 {
        self.dot_fp4_sum(weights, std::array::from_ref(inputs))
    }
}

impl Avx512 {
    /// As `dot_fp4`, with the sum of several blocks. The first has the correction of them all.
    #[inline(always)]
    pub(crate) fn dot_fp4_sum<const N: usize>(
        self,
        weights: &[__m512i; 4],
        inputs: &[ByteBlock; N],
    ) -> __m512 {
        avx512! {
            let mut sums = _mm512_set1_epi32(inputs[0].correction);
            for block in inputs {
                let quads: [i32; 4] = cast(block.values);
                for (&weights, &quad) in weights.iter().zip(&quads) {
                    sums = _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(quad));
                }
            }
            _mm512_cvtepi32_ps(sums)
        }
    }
}
