//! Numbers and names as a reader wants them.

/// `value` to three digits or to a whole number, with commas between the thousands.
pub(crate) fn number(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals > 0 {
        return text.trim_end_matches('0').trim_end_matches('.').into();
    }
    let digits = text.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    digits.collect::<Vec<_>>().join(",").replace("-,", "-")
}

/// The same, with M, G or T in place of zeros.
pub(crate) fn short(value: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M")];
    match units.into_iter().find(|&(least, _)| value >= least) {
        Some((unit, name)) => format!("{}{name}", number(value / unit)),
        None => number(value),
    }
}

pub(crate) fn dollars(value: f64) -> String {
    match value {
        0.1..100.0 => format!("${value:.2}"),
        _ => format!("${}", number(value)),
    }
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// A latency in milliseconds. One that failed requests make infinite is "never".
pub(crate) fn millis(ms: f64) -> String {
    if ms.is_finite() { format!("{} ms", number(ms)) } else { "never".into() }
}

/// `1 rack`, `2.5 racks`.
pub(crate) fn counted(count: f64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1.0 { "" } else { "s" })
}

/// A user's text, unable to steer a terminal.
pub(crate) fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Lines beside their labels. A label that repeats is left out.
pub(crate) fn labelled(lines: &[(&str, String)]) -> String {
    let line = |(at, (label, text)): (usize, &(&str, String))| {
        let label = if at > 0 && lines[at - 1].0 == *label { "" } else { label };
        format!("{label:<12}{}", plain(text))
    };
    lines.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let cases = [(0.0, "0"), (0.012_34, "0.0123"), (10.0, "10"), (99.96, "100"), (1.5, "1.5")];
        for (value, text) in cases.into_iter().chain([(1_234_567.8, "1,234,568"), (-120.0, "-120")])
        {
            assert_eq!(number(value), text);
        }
        assert_eq!([3e4, 2.5e6].map(short), ["30,000", "2.5M"]);
    }
}
