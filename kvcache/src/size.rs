//! Amounts of memory as users write them: `0`, `512MiB`, `200GB` or `30000tok`.

use std::fmt;
use std::str::FromStr;

use crate::CacheGroups;

/// A number of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
        match units.into_iter().find(|(_, shift)| self.0 >> shift > 0) {
            Some((unit, shift)) => write!(f, "{:.1} {unit}", self.0 as f64 / f64::powi(2.0, shift)),
            None => write!(f, "{} B", self.0),
        }
    }
}

/// The capacity of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// This much memory.
    Bytes(Bytes),
    /// Room for this many tokens.
    Tokens(u64),
}

impl Size {
    /// Whether it asks for no cache at all.
    pub fn is_zero(self) -> bool {
        matches!(self, Self::Bytes(Bytes(0)) | Self::Tokens(0))
    }

    /// The whole blocks that fit, each of `block_bytes`, for rows of `block_size` tokens.
    pub fn blocks(self, block_size: usize, block_bytes: Bytes, groups: CacheGroups) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.0 / block_bytes.0,
            Self::Tokens(tokens) => groups.blocks_for(tokens / block_size as u64),
        }
    }
}

/// The capacity of a host pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostSize {
    /// As [`HostSize::auto`] gives it.
    Auto,
    /// As given.
    Fixed(Size),
}

impl HostSize {
    /// The size for a worker that has this much `free` memory, and this large a `device` pool.
    ///
    /// The pool is pinned, so it leaves room for two more servers that start at the same time. Pinning
    /// delays the start, which a pool of many times the device's size seldom repays.
    pub fn auto(free: Bytes, device: Bytes) -> Bytes {
        Bytes((free.0 / 3).min(device.0.saturating_mul(4)))
    }

    /// The size, unless it is automatic.
    pub fn fixed(self) -> Option<Size> {
        match self {
            Self::Auto => None,
            Self::Fixed(size) => Some(size),
        }
    }
}

impl FromStr for HostSize {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        match text.trim().eq_ignore_ascii_case("auto") {
            true => Ok(Self::Auto),
            false => text.parse().map(Self::Fixed),
        }
    }
}

/// Text that is not a [`Size`].
#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a size; write 0, or a number with a unit, such as 512MiB, 200GB or 30000tok")]
pub struct SizeError(String);

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let invalid = || SizeError(text.to_owned());
        let number = text.trim().trim_end_matches(char::is_alphabetic);
        let unit = text.trim()[number.len()..].to_ascii_lowercase();
        let number = number.trim_end();
        let scale = match unit.as_str() {
            "tok" => return number.parse().map(Self::Tokens).map_err(|_| invalid()),
            "" if number == "0" => 1,
            "b" => 1,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "tb" => 1_000_000_000_000,
            "kib" => 1 << 10,
            "mib" => 1 << 20,
            "gib" => 1 << 30,
            "tib" => 1_u64 << 40,
            _ => return Err(invalid()),
        };
        let bytes = number.parse::<f64>().map_err(|_| invalid())? * scale as f64;
        let fits = (0.0..u64::MAX as f64).contains(&bytes);
        fits.then_some(Self::Bytes(Bytes(bytes as u64))).ok_or_else(invalid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_bytes_and_tokens() {
        let cases = [
            ("0", Size::Bytes(Bytes(0))),
            ("512MiB", Size::Bytes(Bytes(512 << 20))),
            ("1.5 gib", Size::Bytes(Bytes(3 << 29))),
            ("200GB", Size::Bytes(Bytes(200_000_000_000))),
            ("30000tok", Size::Tokens(30_000)),
        ];
        for (text, size) in cases {
            assert_eq!(text.parse::<Size>().unwrap(), size, "{text}");
        }
    }

    #[test]
    fn a_bare_negative_or_huge_number_is_refused() {
        for text in ["", "512", "-1GB", "1.5tok", "GB", "1e30TB", "12 parsecs", "NaN GB", "1é"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
