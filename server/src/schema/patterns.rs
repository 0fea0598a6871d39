//! Regular expressions for string formats, and for patterns that look ahead.

/// The look-aheads of zod's `email` and pydantic's `Decimal`, each with a pattern that says the same.
const NEGATIVE: [(&str, &str); 3] = [
    (r"\.", r"^(?:[^.][\s\S]*)?$"),
    (r".*\.\.", r"^\.?(?:[^.]+\.)*[^.]*$"),
    (r"^[-+.]*$", r"[^-+.]"),
];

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

/// A pattern for every string but `words`, unless there are too many or they are too long.
pub(super) fn all_but(words: &[&str]) -> Option<String> {
    // Each character nests a group, and the parser of patterns limits their depth.
    let fits = words.len() <= 256 && words.iter().all(|word| word.len() <= 64);
    fits.then(|| format!("^{}$", rest_but(words)))
}

fn rest_but(words: &[&str]) -> String {
    let mut tails = std::collections::BTreeMap::<char, Vec<&str>>::new();
    for mut chars in words.iter().map(|word| word.chars()) {
        if let Some(first) = chars.next() {
            tails.entry(first).or_default().push(chars.as_str());
        }
    }
    let escaped = |next: &char| match next.is_ascii_alphanumeric() {
        true => next.to_string(),
        false => format!(r"\x{{{:x}}}", *next as u32),
    };
    let other = match tails.is_empty() {
        true => r"[\s\S]+".into(),
        false => format!(r"[^{}][\s\S]*", tails.keys().map(escaped).collect::<String>()),
    };
    let same = tails.iter().map(|(first, tails)| format!("|{}{}", escaped(first), rest_but(tails)));
    format!("(?:{other}{}{})", same.collect::<String>(), if words.contains(&"") { "" } else { "|" })
}

/// Whether `pattern` looks ahead or behind, which no lexer can.
pub(super) fn looks_around(pattern: &str) -> bool {
    ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|opening| pattern.contains(opening))
}

/// Patterns that together say what `pattern` does, if it looks ahead only from its start.
pub(super) fn without_look_ahead(pattern: &str) -> Option<Vec<String>> {
    let (mut rest, mut patterns) = (pattern.strip_prefix('^')?, Vec::new());
    while rest.starts_with("(?=") || rest.starts_with("(?!") {
        let end = group_end(rest)?;
        let inner = &rest[3..end];
        patterns.push(match rest.starts_with("(?=") {
            true => format!("^(?:{inner})"),
            false => NEGATIVE.iter().find(|(known, _)| *known == inner)?.1.into(),
        });
        rest = &rest[end + 1..];
    }
    patterns.push(format!("^{rest}"));
    (!patterns.iter().any(|pattern| looks_around(pattern))).then_some(patterns)
}

/// Where the group that starts `pattern` is closed.
fn group_end(pattern: &str) -> Option<usize> {
    let (mut depth, mut in_class, mut chars) = (0, false, pattern.char_indices());
    while let Some((at, next)) = chars.next() {
        match next {
            '\\' => _ = chars.next(),
            '[' | ']' => in_class = next == '[',
            '(' if !in_class => depth += 1,
            ')' if !in_class && depth == 1 => return Some(at),
            ')' if !in_class => depth -= 1,
            _ => {}
        }
    }
    None
}
