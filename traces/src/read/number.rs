//! Numbers as people write them: 1234, 1,234, 1.234,5, 1 234, 12.0 and 1.2E+03.

use super::error::{Fault, excerpt};
use super::options::Decimal;
use crate::MAX_TOKENS;

/// Reads the numbers of one file, and learns its decimal mark from those that show it.
pub(crate) struct Numbers {
    /// The mark that the user named or an earlier number showed or was taken to have.
    mark: Option<Decimal>,
    /// The mark that goes with the file's separator.
    usual: Option<Decimal>,
    /// What the user should hear of a mark that neither a number nor the separator showed.
    pub(crate) assumption: Option<String>,
}

impl Numbers {
    pub(crate) fn new(named: Option<Decimal>, separator: u8) -> Self {
        let usual = match separator {
            b',' => Some(Decimal::Point),
            b';' => Some(Decimal::Comma),
            _ => None,
        };
        Self { mark: named, usual, assumption: None }
    }

    /// A number that may have a fraction.
    pub(crate) fn real(&mut self, text: &str) -> Result<f64, Fault> {
        // Three decimals are common in times, so a mark that can be the decimal one is.
        let guess = match text.contains(',') {
            true => self.usual.filter(|&usual| usual == Decimal::Comma),
            false => Some(Decimal::Point),
        };
        let is_open = self.mark.is_none() && guess != self.usual;
        let value = self.parse(text, guess)?;
        if is_open && read_as(text, Decimal::Comma).is_some_and(|other| other != value) {
            self.assumption = Some(format!(
                "{} is read as {value}; if its point groups thousands, pass --decimal comma",
                excerpt(text)
            ));
        }
        Ok(value)
    }

    /// A count of tokens.
    pub(crate) fn tokens(&mut self, text: &str) -> Result<u32, Fault> {
        let count = match text.parse::<u32>() {
            Ok(count) => f64::from(count),
            Err(_) => self.parse(text, self.usual.filter(|&usual| usual == Decimal::Point))?,
        };
        if count < 0.0 || count.fract() != 0.0 {
            let is_whole =
                |&mark: &Decimal| read_as(text, mark).is_some_and(|n| n > 0.0 && n.fract() == 0.0);
            let cure = [Decimal::Point, Decimal::Comma].into_iter().find(is_whole);
            let cure = cure.map(|mark| format!("; it is one with --decimal {mark}"));
            return Err(Fault::is_not(
                text,
                &format!("a count of tokens{}", cure.unwrap_or_default()),
            ));
        }
        if count > f64::from(MAX_TOKENS) {
            return Err(Fault::is_not(text, &format!("within the limit of {MAX_TOKENS} tokens")));
        }
        Ok(count as u32)
    }

    /// `guess` is the mark to assume if neither this number nor an earlier one shows it.
    fn parse(&mut self, text: &str, guess: Option<Decimal>) -> Result<f64, Fault> {
        let readings = (read_as(text, Decimal::Point), read_as(text, Decimal::Comma));
        let (mark, value) = match readings {
            (None, None) => return Err(Fault::is_not(text, "a number")),
            (Some(point), Some(comma)) if point == comma => return Ok(point),
            (Some(point), None) => (Decimal::Point, point),
            (None, Some(comma)) => (Decimal::Comma, comma),
            (Some(point), Some(comma)) => match self.mark.or(guess) {
                Some(Decimal::Point) => (Decimal::Point, point),
                Some(Decimal::Comma) => (Decimal::Comma, comma),
                None => {
                    return Err(Fault::Ambiguous(format!(
                        "{} is {point} with --decimal point and {comma} with --decimal comma; \
                         pass one of them",
                        excerpt(text)
                    )));
                }
            },
        };
        match *self.mark.get_or_insert(mark) {
            same if same == mark => Ok(value),
            other => Err(Fault::Ambiguous(format!(
                "{} has a decimal {mark}, but the numbers so far were read with a decimal \
                 {other}; if all have a decimal {mark}, pass --decimal {mark}",
                excerpt(text)
            ))),
        }
    }
}

/// The value of `text` if `mark` is the decimal mark and any other one groups thousands.
fn read_as(text: &str, mark: Decimal) -> Option<f64> {
    let (point, other) = if mark == Decimal::Point { ('.', ',') } else { (',', '.') };
    let groups = [other, ' ', '\u{a0}', '\u{202f}', '\''];
    let (whole, fraction) = text.split_once(point).unwrap_or((text, ""));
    let value: f64 = if whole.contains(groups) {
        let mut parts = whole.trim_start_matches(['-', '+']).split(groups);
        let lead = parts.next()?;
        let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        let grouped = matches!(lead.len(), 1..=3)
            && !lead.starts_with('0')
            && parts.all(|part| part.len() == 3 && digits(part));
        grouped.then(|| format!("{}.{fraction}", whole.replace(groups, "")))?.parse().ok()?
    } else if mark == Decimal::Comma && whole.len() < text.len() {
        format!("{whole}.{fraction}").parse().ok()?
    } else {
        text.parse().ok()?
    };
    value.is_finite().then_some(value)
}

/// A number for a name, so that 12, "12" and 12.0 are one name and any other text is its own.
pub(crate) fn name(text: &str) -> u64 {
    let whole = text.strip_suffix(".0").filter(|whole| whole.parse::<i128>().is_ok());
    let text = whole.unwrap_or(text);
    text.parse().unwrap_or_else(|_| first_word(blake3::hash(text.as_bytes())))
}

/// The first 64 bits of a hash.
pub(crate) fn first_word(hash: blake3::Hash) -> u64 {
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

/// The names in a list such as `[1, 2, 3]` or `a1 b2 c3`.
pub(crate) fn names(list: &str) -> Result<Vec<u64>, Fault> {
    let inner = list.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(list);
    let no_name = |item: &str| {
        item.contains(['[', ']', '{', '}']) || matches!(item, "null" | "n/a" | "NaN" | "..." | "")
    };
    inner
        .split(|c: char| matches!(c, ',' | ';' | '|') || c.is_ascii_whitespace())
        .filter(|item| !item.is_empty())
        .map(|item| {
            item.parse().or_else(|_| match item.trim_matches(['"', '\'']) {
                bare if bare.contains("E+") => Err(Fault::is_not(
                    item,
                    "a block id: a spreadsheet has rounded it, so different ids may now be equal",
                )),
                bare if no_name(bare) => Err(Fault::is_not(item, "a block id")),
                bare => Ok(name(bare)),
            })
        })
        .collect()
}

/// A count of tokens in JSON.
pub(crate) fn tokens(text: &str) -> Result<u32, Fault> {
    Numbers::new(None, b',').tokens(text)
}

/// A whole number above zero in JSON.
pub(crate) fn positive(text: &str) -> Result<u32, Fault> {
    let number = tokens(text).ok().filter(|&number| number > 0);
    number.ok_or_else(|| Fault::is_not(text, "a positive whole number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_read_in_every_usual_spelling() {
        for text in ["1234", "1,234", "1 234", "1\u{a0}234", "1'234", "1234.0", "1.234E+03"] {
            assert_eq!(Numbers::new(None, b',').tokens(text), Ok(1234), "{text}");
        }
    }

    #[test]
    fn what_is_no_count_is_refused() {
        for text in ["-1", "1.5", "NaN", "inf", "n/a", "12,34,5", "about 5", "1e9", "0x10", ""] {
            assert!(matches!(Numbers::new(None, b',').tokens(text), Err(Fault::Bad(_))), "{text}");
        }
    }

    #[test]
    fn an_earlier_number_settles_a_doubtful_one() {
        assert!(matches!(Numbers::new(None, b';').tokens("1.000"), Err(Fault::Ambiguous(_))));
        let mut numbers = Numbers::new(None, b';');
        assert_eq!(numbers.real("0,5"), Ok(0.5));
        assert_eq!(numbers.tokens("1.000"), Ok(1000));
    }

    #[test]
    fn a_later_number_that_contradicts_a_guess_stops_the_reading() {
        let mut numbers = Numbers::new(None, b';');
        assert_eq!(numbers.real("1.234"), Ok(1.234));
        assert!(matches!(numbers.real("1.234,5"), Err(Fault::Ambiguous(_))));
    }
}
