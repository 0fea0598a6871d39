//! The instruction sets that kernels run on, and the choice among them at run time.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod vector;

#[cfg(target_arch = "x86_64")]
pub(crate) use amx::{AMX_ROWS, Amx};
#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
pub(crate) use portable::Portable;

/// Only x86 has one.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy)]
pub(crate) enum Amx {}

/// The instruction set that the kernels use.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) IsaKind);

#[derive(Clone, Copy, Debug)]
pub(crate) enum IsaKind {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
}

impl Isa {
    /// Plain Rust, which the compiler vectorizes for whatever every such machine has.
    pub const PORTABLE: Self = Self(IsaKind::Portable(Portable));

    /// The best that this machine supports.
    pub fn detect() -> Self {
        Self::supported().last().unwrap_or(Self::PORTABLE)
    }

    /// All that this machine supports, the best last.
    pub fn supported() -> impl Iterator<Item = Self> {
        let choices = [
            Some(IsaKind::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaKind::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(IsaKind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Amx::detect().map(IsaKind::Amx),
        ];
        choices.into_iter().flatten().map(Self)
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        match self.0 {
            IsaKind::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Amx(_) => "AMX",
        }
    }

    pub(crate) fn amx(self) -> Option<Amx> {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            IsaKind::Amx(amx) => Some(amx),
            _ => None,
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] value of an [`Isa`].
macro_rules! dispatch {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.0 {
            $crate::simd::IsaKind::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaKind::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaKind::Avx512($simd)
            | $crate::simd::IsaKind::Amx($crate::simd::Amx($simd)) => $body,
        }
    };
}
pub(crate) use dispatch;

pub(crate) use self::vector::{
    ByteBlock, FP4_OFFSET, FP8_BITS_DIVISOR, FP8_DIVISOR, LANES, Line, Simd,
};
