//! Comment lines, which every format passes over.

use super::blank;

pub(super) const COMMENTS: &str = "comment lines, passed over";

/// Whether a line is a comment or the fence that a copy from Markdown brings along.
pub(super) fn is_comment(line: &[u8]) -> bool {
    // A spreadsheet's errors, #N/A and #DIV/0!, are values.
    let is_error = str::from_utf8(line).is_ok_and(blank::is_blank)
        || line.ends_with(b"!") && !line.contains(&b' ');
    !is_error && [&b"#"[..], b"//", b"```"].iter().any(|mark| line.starts_with(mark))
}
