//! JavaScript cuts strings between the halves of an emoji, and writes what is left as a JSON escape
//! that is no character.

use std::borrow::Cow;

const REPLACEMENT: &[u8; 6] = br"\ufffd";

/// `json` with U+FFFD for each surrogate that is not one of a pair.
pub(super) fn replace_lone(json: &[u8]) -> Cow<'_, [u8]> {
    let unit = |at: usize| {
        let digits = json.get(at..at + REPLACEMENT.len())?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut repaired, mut at) = (Cow::Borrowed(json), 0);
    while let Some(plain) = json.get(at..).and_then(|rest| rest.iter().position(|&b| b == b'\\')) {
        at += plain;
        at += match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + 6), Some(0xdc00..0xe000)) => 12,
            Some(0xd800..0xe000) => {
                repaired.to_mut()[at..at + 6].copy_from_slice(REPLACEMENT);
                6
            }
            _ => 2,
        };
    }
    repaired
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_halves_without_a_partner_are_replaced() {
        let json = br#""\ud83d \uD83D\uDE00 \ude00\ud83d\ud83d\ude00 \\ud83d \u00e9\ud83d""#;
        let text: String = serde_json::from_slice(&replace_lone(json)).unwrap();
        assert_eq!(text, "\u{fffd} 😀 \u{fffd}\u{fffd}😀 \\ud83d é\u{fffd}");
        assert_eq!(*replace_lone(br"\ud8\"), *br"\ud8\");
    }
}
