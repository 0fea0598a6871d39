//! Which matrices go to Intel's matrix unit, and how their FP8 weights are coded for it.

use terrace_model::Format;

/// The inputs of one multiplication of tiles.
pub(super) const STEP: usize = 32;
/// What inputs for 8-bit weights are multiplied by, to keep their products with FP8 normal.
pub(super) const LIFT: f32 = (1_u128 << 64) as f32;

pub(super) fn takes(format: Format, cols: usize) -> bool {
    !matches!(format, Format::F32 | Format::F16) && cols.is_multiple_of(STEP)
}

/// Orders the bits of an E4M3 code as `Amx::fp8_pairs` reads them.
///
/// The matrix unit drops subnormal values, so they go to zero or to the least normal one. That moves
/// a weight by at most 1/57,000 of the largest that its scale allows.
pub(super) fn from_e4m3(code: u8) -> u8 {
    let size = if code & 0x78 == 0 { (code & 4) << 1 } else { code & 0x7f };
    code & 0x80 | (size & 15) << 3 | size >> 4
}

pub(super) fn to_e4m3(code: u8) -> u8 {
    code & 0x80 | (code & 7) << 4 | code >> 3 & 15
}
