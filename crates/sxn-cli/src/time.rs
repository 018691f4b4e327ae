//! Times and durations as people type and read them.

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

fn duration(text: &str) -> Option<jiff::SignedDuration> {
    text.trim()
        .to_lowercase()
        .parse::<Span>()
        .ok()?
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .ok()
}

/// Parses `--for`.
pub fn seconds(text: &str) -> Result<u64, String> {
    let duration = duration(text).ok_or("give a number and a unit, such as 90s, 15m, 8h or 2d")?;
    let seconds = u64::try_from(duration.as_secs()).ok().filter(|seconds| *seconds > 0);
    seconds.ok_or_else(|| "it must last at least a second".into())
}

/// Parses `--since` and `--until`.
pub fn moment(text: &str) -> Result<Timestamp, String> {
    moment_at(text, Timestamp::now(), &TimeZone::system()).ok_or_else(|| {
        "give a time ago (15m, 2h, 7d), a local time (2026-01-05, \"2026-01-05 10:00\", 10:00, \
         today, yesterday) or an exact one (2026-01-05T10:00:00Z, @1767607200)"
            .into()
    })
}

fn moment_at(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let text = text.trim();
    let today = zone.to_datetime(now).date();
    let local = match text.to_lowercase().as_str() {
        "now" => return Some(now),
        "today" => today.into(),
        "yesterday" => today.yesterday().ok()?.into(),
        _ if let Some(seconds) = text.strip_prefix('@') => {
            return Timestamp::from_duration(
                SignedDuration::try_from_secs_f64(seconds.parse().ok()?).ok()?,
            )
            .ok();
        }
        _ if let Ok(exact) = text.parse() => return Some(exact),
        _ if let Ok(local) = text.parse::<DateTime>() => local,
        _ if !text.contains(':')
            && let Some(ago) = duration(text) =>
        {
            return now.checked_sub(ago.abs()).ok();
        }
        _ if text.contains(':') => today.to_datetime(text.parse::<Time>().ok()?),
        _ => return None,
    };
    zone.to_timestamp(local).ok()
}

pub fn local(time: Timestamp) -> String {
    TimeZone::system().to_datetime(time).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn until(end: Option<Timestamp>) -> String {
    format!("until {}", end.map_or("reboot".into(), local))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_moments() {
        let now = "2026-01-05T10:00:00Z".parse().unwrap();
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        for (typed, meant) in [
            ("90m", Some("2026-01-05T08:30:00Z")),
            ("-1h", Some("2026-01-05T09:00:00Z")),
            ("2 days ago", Some("2026-01-03T10:00:00Z")),
            ("Yesterday", Some("2026-01-03T22:00:00Z")),
            ("2026-01-02", Some("2026-01-01T22:00:00Z")),
            ("2026-01-02 03:04", Some("2026-01-02T01:04:00Z")),
            ("09:30", Some("2026-01-05T07:30:00Z")),
            ("2026-01-02T03:04:05.5+01:00", Some("2026-01-02T02:04:05.5Z")),
            ("@5m", None),
            ("@1767607200", Some("2026-01-05T10:00:00Z")),
            ("10", None),
            ("1 month", None),
        ] {
            assert_eq!(
                moment_at(typed, now, &zone),
                meant.map(|meant| meant.parse().unwrap()),
                "{typed}"
            );
        }
    }

    #[test]
    fn reads_durations() {
        assert_eq!([" 1H30m", "2d"].map(seconds), [Ok(5400), Ok(172_800)]);
        assert!(["5", "0s", "-1h", ""].iter().all(|typed| seconds(typed).is_err()));
    }
}
