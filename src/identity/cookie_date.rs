//! Reads a cookie's `Expires` by RFC 6265, section 5.1.1. The `cookie` crate reads only a few of the
//! forms that servers write, and keeps a cookie that one of the others deletes.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use jiff::{civil::DateTime, tz::Offset};

const MONTHS: [&str; 12] = [
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
];

/// When the cookie of a `Set-Cookie` line expires, if an attribute has a date for that.
pub(super) fn expires(line: &str) -> Option<SystemTime> {
    let attributes = line.split(';').skip(1).filter_map(|it| it.split_once('='));
    let dates = attributes.filter(|(name, _)| name.trim().eq_ignore_ascii_case("expires"));
    dates.filter_map(|(_, date)| parse(date)).last()
}

fn parse(date: &str) -> Option<SystemTime> {
    let (mut time, mut day, mut month, mut year) = (None, None, None, None);
    for token in date.split(|c: char| !c.is_ascii_alphanumeric() && c != ':') {
        if let (None, Some(found)) = (time, read_time(token)) {
            time = Some(found);
        } else if let (None, Some(found)) = (day, read_number(token, 1..=2)) {
            day = Some(found);
        } else if let (None, Some(found)) = (month, read_month(token)) {
            month = Some(found);
        } else if year.is_none() {
            year = read_number::<i16>(token, 2..=4);
        }
    }
    let year = match year? {
        short @ 0..70 => short + 2000,
        short @ 70..100 => short + 1900,
        full => full,
    };
    let [hour, minute, second] = time?;
    let civil = DateTime::new(year, month?, day?, hour, minute, second, 0).ok()?;
    let seconds = Offset::UTC.to_timestamp(civil).ok()?.as_second();
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

/// The number that a token starts with, if it has this many digits.
fn read_number<T: std::str::FromStr>(token: &str, digits: RangeInclusive<usize>) -> Option<T> {
    let number = token.split(|c: char| !c.is_ascii_digit()).next()?;
    number
        .parse()
        .ok()
        .filter(|_| digits.contains(&number.len()))
}

fn read_time(token: &str) -> Option<[i8; 3]> {
    let mut fields = token.split(':').map(|field| read_number(field, 1..=2));
    Some([fields.next()??, fields.next()??, fields.next()??])
}

fn read_month(token: &str) -> Option<i8> {
    let start = token.get(..3)?;
    let mut months = MONTHS.iter().zip(1..);
    months.find_map(|(name, number)| name.eq_ignore_ascii_case(start).then_some(number))
}
