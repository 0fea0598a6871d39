//! What people and programs write in a cell that has no value.

/// By hand, in spreadsheets, and from R, pandas, Python and SQL.
const SPELLINGS: &[&str] = &[
    "", "-", "--", "\u{2013}", "\u{2014}", "n/a", "n.a.", "n.a", "na", "#n/a", "#na", "<na>",
    "nan", "nat", "none", "null", "\\n",
];

/// Whether the trimmed `text` of a cell says that it is empty.
pub(crate) fn is_blank(text: &str) -> bool {
    // Nearly every cell of a trace is a number, a date or a list.
    !matches!(text.as_bytes(), [b'0'..=b'9' | b'[', ..])
        && SPELLINGS.iter().any(|blank| text.eq_ignore_ascii_case(blank))
}
