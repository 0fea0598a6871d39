//! The instruction sets that kernels run on, and the choice among them at run time.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod avx512_dots;
mod dots;
mod features;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_dots;
mod portable;
mod vector;

use std::str::FromStr;

pub(crate) use self::dots::{Bf16Dot, ByteBlock, FP4_OFFSET, Fp4Dot};
pub(crate) use self::features::Features;
use self::portable::Portable;
pub(crate) use self::vector::{FP8_BITS_DIVISOR, FP8_DIVISOR, LANES, Line, STREAM_AHEAD, Simd};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::{
    amx::{AMX_ROWS, Amx},
    avx2::Avx2,
    avx512::Avx512,
    avx512_dots::{Avx512Bf16, Vnni},
};
#[cfg(target_arch = "aarch64")]
pub(crate) use self::{
    neon::Neon,
    neon_dots::{NeonBf16, NeonDot, NeonI8mm},
};

/// Only x86 has one.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy)]
pub(crate) enum Amx {}

/// The instruction set that the kernels use.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) IsaKind);

/// Defines [`IsaKind`] from the instruction sets of each architecture, the best last.
macro_rules! instruction_sets {
    ($($arch:literal: $($kind:ident $name:literal),+;)+) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum IsaKind {
            Portable(Portable),
            $($(#[cfg(target_arch = $arch)] $kind($kind),)+)+
        }

        $($(
            #[cfg(target_arch = $arch)]
            impl From<$kind> for IsaKind {
                fn from(features: $kind) -> Self {
                    Self::$kind(features)
                }
            }
        )+)+

        impl Isa {
            /// All that this machine supports, the best last.
            pub fn supported() -> impl Iterator<Item = Self> {
                let choices = [
                    Some(IsaKind::Portable(Portable)),
                    $($(#[cfg(target_arch = $arch)] $kind::detect().map(IsaKind::$kind),)+)+
                ];
                choices.into_iter().flatten().map(Self)
            }

            /// Its name.
            pub fn name(self) -> &'static str {
                match self.0 {
                    IsaKind::Portable(_) => "portable",
                    $($(#[cfg(target_arch = $arch)] IsaKind::$kind(_) => $name,)+)+
                }
            }
        }
    };
}

instruction_sets! {
    "x86_64": Avx2 "AVX2", Avx512 "AVX-512", Vnni "AVX-512-VNNI", Avx512Bf16 "AVX-512-BF16", Amx "AMX";
    "aarch64": Neon "NEON", NeonDot "NEON-DOT", NeonI8mm "NEON-I8MM", NeonBf16 "NEON-BF16";
}

impl Isa {
    /// Plain Rust, which the compiler vectorizes for whatever every such machine has.
    const PORTABLE: Self = Self(IsaKind::Portable(Portable));

    /// The best that this machine supports.
    pub fn detect() -> Self {
        Self::supported().last().unwrap_or(Self::PORTABLE)
    }

    /// The same, or the next best if it rounds the inputs of BF16 weights to BF16.
    pub fn precise(self) -> Self {
        dispatch_bf16!(self, dot => Self(dot.0.into()), self)
    }

    pub(crate) fn amx(self) -> Option<Amx> {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            IsaKind::Amx(amx) => Some(amx),
            _ => None,
        }
    }

    pub(crate) fn has_bf16_dot(self) -> bool {
        dispatch_bf16!(self, _dot => true, false)
    }
}

/// `auto`, `precise` or a name, in which letter case and punctuation do not count.
impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let plain = |name: &str| name.replace(['-', '_', ' '], "").to_lowercase();
        let best = [("auto", Self::detect()), ("precise", Self::detect().precise())];
        let choices = || best.into_iter().chain(Self::supported().map(|isa| (isa.name(), isa)));
        let found = choices().find(|(choice, _)| plain(choice) == plain(name));
        found.map(|(_, isa)| isa).ok_or_else(|| {
            let names: Vec<_> = choices().map(|(choice, _)| choice).collect();
            format!("that names no instruction set of this CPU; take one of {}", names.join(", "))
        })
    }
}

/// Evaluates `$body` with `$dot` bound to the [`Bf16Dot`] of an [`Isa`], or else `$otherwise`.
macro_rules! dispatch_bf16 {
    ($isa:expr, $dot:ident => $body:expr, $otherwise:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::IsaKind::Avx512Bf16($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::IsaKind::NeonBf16($dot) => $body,
            _ => $otherwise,
        }
    };
}
pub(crate) use dispatch_bf16;

/// Evaluates `$body` with `$dot` bound to the [`Fp4Dot`] of an [`Isa`].
macro_rules! dispatch_fp4 {
    ($isa:expr, $dot:ident => $body:expr) => {{
        use $crate::simd::{self, IsaKind};
        match $isa.0 {
            IsaKind::Portable($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            IsaKind::Vnni($dot)
            | IsaKind::Avx512Bf16(simd::Avx512Bf16($dot))
            | IsaKind::Amx(simd::Amx($dot)) => $body,
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            IsaKind::NeonDot($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            IsaKind::NeonI8mm($dot) | IsaKind::NeonBf16(simd::NeonBf16($dot)) => $body,
        }
    }};
}
pub(crate) use dispatch_fp4;

/// Evaluates `$body` with `$simd` bound to the [`Simd`] of an [`Isa`].
macro_rules! dispatch {
    ($isa:expr, $simd:ident => $body:expr) => {
        $crate::simd::dispatch_fp4!($isa, dot => {
            let $simd = $crate::simd::Fp4Dot::simd(dot);
            $body
        })
    };
}
pub(crate) use dispatch;

#[cfg(test)]
mod tests {
    use super::Isa;

    #[test]
    fn an_instruction_set_is_found_by_its_name_however_that_is_typed() {
        for name in Isa::supported().map(Isa::name) {
            for typed in [name.into(), name.to_lowercase().replace('-', "_"), name.replace('-', "")]
            {
                assert_eq!(typed.parse::<Isa>().unwrap().name(), name);
            }
        }
        assert!("sse2".parse::<Isa>().unwrap_err().contains("auto, precise, portable"));
    }

    #[test]
    fn the_precise_one_is_the_best_without_bf16_dot_products() {
        let best = Isa::supported().filter(|isa| !isa.has_bf16_dot()).last().unwrap();
        assert_eq!("precise".parse::<Isa>().unwrap().name(), best.name());
    }
}
