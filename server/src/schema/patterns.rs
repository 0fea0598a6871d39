//! Regular expressions for string formats, and for patterns that llguidance does not read.

/// zod's pattern for a duration, which every string of that format matches.
pub(super) const ZOD_DURATION: &str = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$";

/// The common spellings of a format that llguidance knows, for strings that it does not write.
pub(crate) fn format_regex(format: &str) -> Option<String> {
    let month_day =
        "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let leap_year = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00";
    let date = format!("([1-9][0-9]{{3}}-({month_day})|({leap_year})-02-29)");
    let clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let time = format!(r"{clock}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{clock})");
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    let (hex, group) = ("[0-9a-fA-F]", "[0-9a-fA-F]{1,4}");
    let in_path = format!("([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{hex}{{2}})");
    Some(match format {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "duration" => {
            let time = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            let days = "[0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D";
            format!("P([0-9]+W|({days})({time})?|{time})")
        }
        "email" => format!(r"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{label}(\.{label})+"),
        "hostname" => format!(r"{label}(\.{label})*"),
        "ipv4" => format!(r"{byte}(\.{byte}){{3}}"),
        "ipv6" => {
            let groups = |most| format!("({group}(:{group}){{0,{most}}})?");
            format!("{group}(:{group}){{7}}|{}::{}", groups(3), groups(2))
        }
        "uuid" => format!("{hex}{{8}}(-{hex}{{4}}){{3}}-{hex}{{12}}"),
        "uri" => {
            let (host, rest) = ("[a-zA-Z0-9._~-]*(:[0-9]+)?", format!("({in_path}|[/?])*"));
            let path = format!("//{host}(/{in_path}*)*|/?{in_path}+(/{in_path}*)*");
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:({path})(\?{rest})?(#{rest})?")
        }
        _ => return None,
    })
}

/// A pattern for just these texts.
pub(super) fn one_of(words: &[&str]) -> String {
    let escaped = |next: char| match next.is_ascii_punctuation() && !"<>".contains(next) {
        true => format!(r"\{next}"),
        false => next.into(),
    };
    let words = words.iter().map(|word| word.chars().map(escaped).collect::<String>());
    format!("^(?:{})$", words.collect::<Vec<_>>().join("|"))
}

/// JavaScript takes some brackets for plain characters, where Rust's syntax wants an escape.
pub(super) fn from_javascript(pattern: &str) -> String {
    let (mut spelled, mut in_class, mut rest) = (String::new(), false, pattern);
    while let Some(next) = rest.chars().next() {
        let up_to = |end: &str| rest.find(end).map(|at| at + end.len());
        let is_braced =
            [r"\p{", r"\P{", r"\x{", r"\u{"].iter().any(|start| rest.starts_with(start));
        let is_count = || {
            rest[1..].trim_start_matches(|next| matches!(next, '0'..='9' | ',')).starts_with('}')
                && rest[1..].starts_with(|next: char| next.is_ascii_digit())
        };
        let whole = match next {
            '\\' if is_braced => up_to("}").or(Some(rest.len())),
            '\\' => rest[1..].chars().next().map(|escaped| 1 + escaped.len_utf8()),
            '[' if in_class && rest.starts_with("[:") => up_to(":]").or(Some(rest.len())),
            _ => None,
        };
        if whole.is_none() && (next == '[' && in_class || next == '{' && !in_class && !is_count()) {
            spelled.push('\\');
        } else if whole.is_none() && matches!(next, '[' | ']') {
            in_class = next == '[';
        }
        let (piece, after) = rest.split_at(whole.unwrap_or(next.len_utf8()));
        spelled +=
            piece.strip_prefix('\\').filter(|sign| ["<", ">"].contains(sign)).unwrap_or(piece);
        rest = after;
    }
    spelled
}

/// Whether `pattern` looks ahead or behind, which no lexer can.
pub(super) fn looks_around(pattern: &str) -> bool {
    ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|opening| pattern.contains(opening))
}

/// The look-aheads at the start of `pattern`, and then the rest, each as a pattern that must match
/// (`true`) or must not. Every text that passes them all matches `pattern`.
pub(super) fn look_aheads(pattern: &str) -> Vec<(String, bool)> {
    let Some(mut rest) = pattern.strip_prefix('^') else { return vec![(pattern.into(), true)] };
    let mut parts = Vec::new();
    while (rest.starts_with("(?=") || rest.starts_with("(?!"))
        && let Some(end) =
            group_end(rest).filter(|&end| !rest[end + 1..].starts_with(['?', '*', '+', '{']))
    {
        let inner = &rest[3..end];
        parts.push((format!("^(?:{})", inner.trim_start_matches('^')), rest.starts_with("(?=")));
        rest = &rest[end + 1..];
    }
    parts.push((format!("^{rest}"), true));
    parts
}

/// The same parts, if no other text matches. In `^(?!a)b|c`, the look-ahead does not apply to `c`.
pub(super) fn exact_look_aheads(pattern: &str) -> Option<Vec<(String, bool)>> {
    let parts = look_aheads(pattern);
    (parts.len() == 1 || find_outside_groups(pattern, '|').is_none()).then_some(parts)
}

/// Where the group that starts `pattern` is closed.
fn group_end(pattern: &str) -> Option<usize> {
    find_outside_groups(pattern, ')')
}

/// The first `sign` after which no group or class is open.
fn find_outside_groups(pattern: &str, sign: char) -> Option<usize> {
    let (mut depth, mut in_class, mut chars) = (0, false, pattern.char_indices());
    while let Some((at, next)) = chars.next() {
        match next {
            '\\' => _ = chars.next(),
            '[' | ']' => in_class = next == '[',
            '(' if !in_class => depth += 1,
            ')' if !in_class => depth -= 1,
            _ => {}
        }
        if next == sign && depth == 0 && !in_class {
            return Some(at);
        }
    }
    None
}
