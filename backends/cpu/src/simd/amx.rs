//! Intel's matrix unit, eight tiles of up to 16 lines, and the vector operations that feed it.
//!
//! Stable Rust has no intrinsics for it. The compiler never uses the tiles, so they keep their
//! contents from one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::Avx512;
use super::vector::{FP4_OFFSET, FP4_TABLE, LANES, Line};

/// The most rows in a tile.
pub(crate) const AMX_ROWS: usize = 16;

/// Proves that the processor has AMX for BF16, and that the system lets us use it.
///
/// The methods are fast only where they are inlined into a closure given to [`enable`](Self::enable).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(pub(crate) Avx512);

impl Amx {
    pub(super) fn detect() -> Option<Self> {
        const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
        let simd = Avx512::detect()?;
        let supported = is_x86_feature_detected!("avx512vbmi")
            && __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES;
        (supported && is_permitted()).then_some(Self(simd))
    }

    /// As [`Simd::enable`](super::Simd::enable).
    #[inline(always)]
    pub(crate) fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found the instructions.
        unsafe { enabled(kernel) }
    }

    /// Gives each tile its number of lines, and zeroes them all.
    #[inline(always)]
    pub(crate) fn configure(self, rows: [usize; 8]) {
        let mut config = [0_u8; 64];
        config[0] = 1;
        for (tile, rows) in rows.into_iter().enumerate() {
            assert!((1..=AMX_ROWS).contains(&rows));
            (config[48 + tile], config[16 + 2 * tile]) = (rows as u8, size_of::<Line>() as u8);
        }
        // SAFETY: it reads these 64 bytes, which are a valid configuration of palette 1.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly)) }
    }

    /// # Safety
    /// The tile must be configured, and `start` must have a line for each of its rows.
    #[inline(always)]
    pub(crate) unsafe fn load<const TILE: u8>(self, start: *const Line) {
        // SAFETY: by the contract above.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) start, in(reg) size_of::<Line>(),
                options(nostack, readonly, preserves_flags));
        }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub(crate) unsafe fn store<const TILE: u8>(self, start: *mut Line) {
        // SAFETY: by the contract above.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) start, in(reg) size_of::<Line>(),
                const TILE, options(nostack, preserves_flags));
        }
    }

    /// Adds to the `f32` of `SUMS` the product of `X` and `W` in BF16. A row of `W` has a pair of
    /// inputs for each lane. Subnormal values count as zero.
    ///
    /// # Safety
    /// `SUMS` and `X` must be configured with the same number of rows, and `W` with 16.
    #[inline(always)]
    pub(crate) unsafe fn multiply_add<const SUMS: u8, const X: u8, const W: u8>(self) {
        // SAFETY: by the contract above.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const X, const W,
                options(nostack, nomem, preserves_flags));
        }
    }

    /// Hints that as many bytes, `ahead` further on, will be read soon.
    #[inline(always)]
    pub(crate) fn prefetch(self, bytes: &[u8], ahead: usize) {
        for line in 0..bytes.len().div_ceil(size_of::<Line>()) {
            let address = bytes.as_ptr().wrapping_add(ahead + line * size_of::<Line>());
            // SAFETY: a hint may name any address.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
        }
    }

    #[inline(always)]
    pub(crate) fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `detect` found the instructions.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    pub(crate) fn add_to(self, sum: &mut Line, values: __m512) {
        // SAFETY: both types are plain bits.
        *sum =
            unsafe { transmute::<__m512, Line>(self.add(transmute::<Line, __m512>(*sum), values)) };
    }

    /// The largest magnitude.
    #[inline(always)]
    pub(crate) fn peak(self, values: __m512) -> f32 {
        // SAFETY: `detect` found the instructions.
        unsafe { _mm512_reduce_max_ps(_mm512_abs_ps(values)) }
    }

    /// The nearest whole numbers.
    #[inline(always)]
    pub(crate) fn round(self, values: __m512) -> __m512 {
        // SAFETY: `detect` found the instructions.
        unsafe { _mm512_roundscale_ps::<_MM_FROUND_TO_NEAREST_INT>(values) }
    }

    /// Whole numbers up to 254, each as the sum of two bytes, and the sum of them all.
    #[inline(always)]
    pub(crate) fn halve(self, numbers: __m512) -> ([[i8; LANES]; 2], i32) {
        // SAFETY: `detect` found the instructions.
        unsafe {
            let numbers = _mm512_cvtps_epi32(numbers);
            let half = _mm512_srai_epi32::<1>(numbers);
            let rest = _mm512_sub_epi32(numbers, half);
            let bytes = [_mm512_cvtepi32_epi8(half), _mm512_cvtepi32_epi8(rest)];
            (bytemuck::cast(bytes), _mm512_reduce_add_epi32(numbers))
        }
    }

    /// Puts floats that are BF16 values side by side.
    #[inline(always)]
    pub(crate) fn pair(self, first: [f32; LANES], second: [f32; LANES]) -> Line {
        // SAFETY: `detect` found the instructions, and all the types are plain bits.
        unsafe {
            let [first, second] = transmute::<[[f32; LANES]; 2], [__m512i; 2]>([first, second]);
            transmute::<__m512i, Line>(_mm512_or_si512(_mm512_srli_epi32::<16>(first), second))
        }
    }

    /// Two of the four codes in each lane, in BF16 and 2^120 too small. With no `first`, the lane
    /// is `second` as a float.
    ///
    /// From its top bit down, a code has the sign, the exponent's last bit, the mantissa and the
    /// exponent's other three bits. So it holds a high byte as it is, and a low byte one bit down.
    #[inline(always)]
    pub(crate) fn fp8_pairs(self, codes: &[u8; 64], first: Option<usize>, second: usize) -> Line {
        let offsets = |code: usize| (((8 * code + 63) % 64) | ((8 * code) << 8)) as i64;
        let lane = |at: usize| offsets(at + first.unwrap_or(0)) | offsets(at + second) << 16;
        let fields: u32 = if first.is_some() { 0x87f0_87f0 } else { 0x87f0_0000 };
        // SAFETY: `detect` found the instructions, and all the types are plain bits.
        unsafe {
            let bytes = _mm512_multishift_epi64_epi8(
                _mm512_set1_epi64(lane(0) | lane(4) << 32),
                transmute::<[u8; 64], __m512i>(*codes),
            );
            let fields = _mm512_set1_epi32(fields.cast_signed());
            transmute::<__m512i, Line>(_mm512_and_si512(bytes, fields))
        }
    }

    /// Twice one weight of each lane, of half a run that lies as for [`Simd::load_fp4`](super::Simd::load_fp4).
    #[inline(always)]
    pub(crate) fn fp4_input(self, codes: [u8; 64], input: usize) -> __m512 {
        const DOUBLED: [f32; 16] = {
            let (mut values, mut code) = ([0.0; 16], 0);
            while code < 16 {
                values[code] = (FP4_TABLE[code] as i16 - FP4_OFFSET) as f32;
                code += 1;
            }
            values
        };
        let shift = (input % 4 * 8 + input / 4 * 4) as i32;
        // SAFETY: `detect` found the instructions, and all the types are plain bits.
        unsafe {
            let words = transmute::<[u8; 64], __m512i>(codes);
            let nibbles = _mm512_srlv_epi32(words, _mm512_set1_epi32(shift));
            _mm512_permutexvar_ps(nibbles, transmute::<[f32; 16], __m512>(DOUBLED))
        }
    }
}

/// Linux makes a process ask, since the tiles enlarge its signal frames.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}
