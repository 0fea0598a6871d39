//! Dates and times of day, in ISO 8601 and the spellings that spreadsheets and logs use.

use jiff::civil::{Date, Time};
use jiff::fmt::temporal::Pieces;

use super::error::{Fault, excerpt};
use super::options::DateOrder;

const MICROS_PER_DAY: i64 = 86_400_000_000;
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

/// A calendar day under each order of day and month. Most spellings give the same under both.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Day {
    day_first: Option<Date>,
    month_first: Option<Date>,
}

impl Day {
    fn plain(date: Date) -> Self {
        Self { day_first: Some(date), month_first: Some(date) }
    }

    fn under(self, order: DateOrder) -> Option<Date> {
        match order {
            DateOrder::DayFirst => self.day_first,
            DateOrder::MonthFirst => self.month_first,
        }
    }
}

/// The year and month of a date.
pub(super) fn month(text: &str, order: Option<DateOrder>) -> Result<(i16, i8), Fault> {
    let (day, ..) = parse(text).ok_or_else(|| Fault::is_not(text, "a date"))?;
    let under = |one| day.under(one).filter(|_| order.is_none_or(|named| named == one));
    let months = [DateOrder::DayFirst, DateOrder::MonthFirst]
        .map(|one| under(one).map(|date| (date.year(), date.month())));
    match months {
        [Some(one), Some(other)] if one != other => Err(Fault::Ambiguous(format!(
            "{} can be day/month or month/day; pass --date-order dmy or mdy",
            excerpt(text)
        ))),
        [one, other] => one.or(other).ok_or_else(|| Fault::is_not(text, "a date in that order")),
    }
}

/// Reads the dates of one file. Only differences matter, so a file that stays within one day needs
/// no order of day and month.
pub(crate) struct Dates {
    order: Option<DateOrder>,
    /// The first row's day, and whether it had a zone.
    first: Option<(Day, bool)>,
}

impl Dates {
    pub(crate) fn new(order: Option<DateOrder>) -> Self {
        Self { order, first: None }
    }

    /// Microseconds since the start of the first row's day, or `None` if `text` is no date.
    pub(crate) fn micros(&mut self, text: &str) -> Option<Result<i64, Fault>> {
        let (day, time, offset_s) = parse(text)?;
        let (first, zoned) = *self.first.get_or_insert((day, offset_s.is_some()));
        if zoned != offset_s.is_some() {
            let what = "like the first row's time: only one of the two has a time zone";
            return Some(Err(Fault::is_not(text, what)));
        }
        let within_day = time.duration_since(Time::midnight()).as_micros() as i64
            - i64::from(offset_s.unwrap_or(0)) * 1_000_000;
        Some(self.days_between(first, day, text).map(|days| days * MICROS_PER_DAY + within_day))
    }

    fn days_between(&mut self, first: Day, day: Day, text: &str) -> Result<i64, Fault> {
        if first == day {
            return Ok(0);
        }
        let days = |order| {
            let allowed = self.order.is_none_or(|settled| settled == order);
            let (first, day) = first.under(order).zip(day.under(order)).filter(|_| allowed)?;
            Some(day.duration_since(first).as_hours() / 24)
        };
        let (order, days) = match (days(DateOrder::DayFirst), days(DateOrder::MonthFirst)) {
            (Some(one), Some(other)) if one == other => return Ok(one),
            (Some(days), None) => (DateOrder::DayFirst, days),
            (None, Some(days)) => (DateOrder::MonthFirst, days),
            (None, None) => {
                return Err(Fault::is_not(text, "in the file's order of day and month"));
            }
            (Some(_), Some(_)) => {
                return Err(Fault::Ambiguous(format!(
                    "in {} the day or the month may come first; pass --date-order dmy or \
                     --date-order mdy",
                    excerpt(text)
                )));
            }
        };
        self.order = Some(order);
        Ok(days)
    }
}

/// The day, the time of day and the zone's offset in seconds.
fn parse(text: &str) -> Option<(Day, Time, Option<i32>)> {
    let clock = |pieces: &Pieces| {
        (pieces.time().unwrap_or_default(), pieces.to_numeric_offset().map(|zone| zone.seconds()))
    };
    if matches!(text.as_bytes(), [_, _, _, _, b'-', ..] | [_, _, _, _, _, _, _, _, b'T', ..])
        && let Ok(pieces) = Pieces::parse(text)
    {
        let (time, offset) = clock(&pieces);
        return Some((Day::plain(pieces.date()), time, offset));
    }
    // A plain number is the usual other case, and has neither two marks nor a month's name.
    if text.parse::<f64>().is_ok() {
        return None;
    }
    let text = year_before_time(text.to_ascii_lowercase());
    let (day, rest) = split_day(&text)?;
    let (time, offset) = clock(&Pieces::parse(&iso_with_time(rest)?).ok()?);
    Some((day, time, offset))
}

/// Moves a year that comes last, as C and Unix tools write it, in front of the time of day.
fn year_before_time(text: String) -> String {
    let mut words: Vec<&str> = text.split_whitespace().collect();
    let is_year = |word: &&str| word.len() == 4 && word.bytes().all(|byte| byte.is_ascii_digit());
    match words.iter().position(|word| word.contains(':')) {
        Some(time) if words.last().is_some_and(is_year) => {
            words[time..].rotate_right(1);
            words.join(" ")
        }
        _ => text,
    }
}

/// The date at the start of lower-case `text`, and what follows it.
fn split_day(text: &str) -> Option<(Day, &str)> {
    let marks = [' ', ',', '-', '/', '.'];
    let mut rest = text;
    if WEEKDAYS.iter().any(|weekday| text.starts_with(weekday)) {
        rest = text.trim_start_matches(|c: char| c.is_ascii_alphabetic());
    }
    let (a, after_a) = rest.trim_start_matches(marks).split_once(marks)?;
    let (b, after_b) = after_a.trim_start_matches(marks).split_once(marks)?;
    let after_b = after_b.trim_start_matches(marks);
    let (c, rest) = after_b.split_at(after_b.bytes().take_while(u8::is_ascii_digit).count());

    let named = |word: &str| MONTHS.iter().position(|month| word.starts_with(month));
    let date = |year: &str, month: &str, day: &str| {
        let century = match year.len() {
            2 => 2000,
            4 => 0,
            _ => return None,
        };
        let month = named(month).map_or_else(|| month.parse().ok(), |at| Some(at as i8 + 1))?;
        Date::new(year.parse::<i16>().ok()? + century, month, day.parse().ok()?).ok()
    };
    let day = if named(a).is_some() {
        Day::plain(date(c, a, b)?)
    } else if a.len() == 4 {
        Day::plain(date(a, b, c)?)
    } else if named(b).is_some() || text.starts_with(&format!("{a}.")) {
        Day::plain(date(c, b, a)?)
    } else {
        Day { day_first: date(c, b, a), month_first: date(c, a, b) }
    };
    day.day_first.or(day.month_first).map(|_| (day, rest))
}

/// An ISO 8601 stamp, on any day, for a lower-case time of day such as ` 6:15:46 pm utc`.
fn iso_with_time(text: &str) -> Option<String> {
    let text = text.trim_start_matches([' ', ',', ':', 't']).replace([' ', '\u{202f}'], "");
    if text.is_empty() {
        return Some("2000-01-01".into());
    }
    let (hour, rest) = text.split_once(':')?;
    let hour: u8 = hour.parse().ok()?;
    let hour = match (rest.contains("am"), rest.contains("pm")) {
        (false, false) => hour,
        (_, afternoon) => (hour <= 12).then_some(hour % 12 + 12 * u8::from(afternoon))?,
    };
    let utc = if rest.contains(['+', '-']) { "" } else { "Z" };
    let rest = rest.replace("am", "").replace("pm", "").replace("utc", utc).replace("gmt", utc);
    Some(format!("2000-01-01T{hour:02}:{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gap_s(first: &str, second: &str) -> Result<f64, Fault> {
        let mut dates = Dates::new(None);
        let first = dates.micros(first).expect(first)?;
        Ok((dates.micros(second).expect(second)? - first) as f64 / 1e6)
    }

    #[test]
    fn every_spelling_gives_the_same_instant() {
        for text in [
            "2023-11-16 18:15:46.5000000",
            "2023-11-16T18:15:46,5",
            "2023/11/16 18:15:46.5",
            "16/11/2023 18:15:46.5",
            "11/16/23 6:15:46.5 PM",
            "16.11.2023 18:15:46,5",
            "16 Nov 2023 18:15:46.5",
            "20231116T181546.5",
            "Thu Nov 16 18:15:46.5 2023",
            "Thursday, November 16, 2023, 6:15:46.5 pm",
        ] {
            assert_eq!(gap_s("2023-11-15 18:15:46", text), Ok(86_400.5), "{text}");
        }
    }

    #[test]
    fn zones_are_applied() {
        for text in [
            "2024-05-12 05:30:01+05:30",
            "2024-05-11T20:00:01-0400",
            "2024-05-12 00:00:01 UTC",
            "Sun May 12 00:00:01 UTC 2024",
            "12/May/2024:02:00:01 +0200",
        ] {
            assert_eq!(gap_s("2024-05-12T00:00:00Z", text), Ok(1.0), "{text}");
        }
        assert!(gap_s("2024-05-12T00:00:00Z", "2024-05-12 00:00:01").is_err());
    }

    #[test]
    fn the_order_of_day_and_month_is_asked_for_only_when_it_matters() {
        assert_eq!(gap_s("01/02/2024 10:00", "01/02/2024 10:01"), Ok(60.0));
        assert_eq!(gap_s("12/05/2024 10:00", "13/05/2024 10:00"), Ok(86_400.0));
        assert!(matches!(gap_s("01/02/2024", "02/02/2024"), Err(Fault::Ambiguous(_))));
    }

    #[test]
    fn grouped_numbers_and_impossible_dates_are_no_dates() {
        for text in ["1.234.567", "1,234,567.5", "1.234,56", "2023-02-30 10:00", "15:46.7"] {
            assert!(Dates::new(None).micros(text).is_none(), "{text}");
        }
    }
}
