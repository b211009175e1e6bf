//! When a volume is backed up, and which of its backups are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::time::Duration;

use croner::Cron;
use jiff::fmt::friendly::SpanParser;
use jiff::tz::TimeZone;
use jiff::{SpanRelativeTo, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Error, Parameters, Result, digest, parse_switch};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// The parameters `backupSchedule` and `backupKeep`, as they were given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<String>,
}

impl Policy {
    pub const SCHEDULE: &str = "backupSchedule";
    const KEEP: &str = "backupKeep";

    pub fn take_from(parameters: &mut Parameters) -> Result<Self> {
        let schedule = |text: &str| text.parse::<Schedule>().ok().map(|_| text.to_owned());
        let keep = |text: &str| text.parse::<Retention>().ok().map(|_| text.to_owned());
        Ok(Self {
            schedule: parameters.take(Self::SCHEDULE, Schedule::SYNTAX, schedule)?,
            keep: parameters.take(Self::KEEP, Retention::SYNTAX, keep)?,
        })
    }

    /// Reads the schedule and the retention without validating them.
    pub fn as_given(parameters: &Parameters) -> Self {
        let [schedule, keep] = [Self::SCHEDULE, Self::KEEP].map(|name| parameters.get(name).map(str::to_owned));
        Self { schedule, keep }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self { schedule: self.schedule.or(other.schedule), keep: self.keep.or(other.keep) }
    }

    pub fn parameters(self) -> BTreeMap<String, String> {
        let given = [(Self::SCHEDULE, self.schedule), (Self::KEEP, self.keep)];
        given.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

/// All times are UTC.
#[derive(Clone, Debug)]
pub enum Schedule {
    Off,
    /// Each volume has a time of its own, within `spread` seconds from `start` seconds into each period.
    Every {
        period: u64,
        start: u64,
        spread: u64,
    },
    Cron(Box<Cron>),
}

impl Schedule {
    const SYNTAX: &str = "nightly, hourly, weekly, an interval such as 6h, a cron line such as \"30 2 * * *\", or off";

    /// The last time, up to `now`, at which the volume with this series was due.
    pub fn previous(&self, series: &str, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Off => None,
            Self::Every { period, start, spread } => {
                let lot = u64::from_str_radix(&digest(series)[..12], 16).ok()?;
                let since_last = (now.as_second().unsigned_abs() + period - (start + lot % spread) % period) % period;
                Timestamp::from_second(now.as_second() - i64::try_from(since_last).ok()?).ok()
            }
            Self::Cron(cron) => {
                let now = Timestamp::from_second(now.as_second()).ok()?.to_zoned(TimeZone::UTC);
                Some(cron.find_previous_occurrence(&now, true).ok()?.timestamp())
            }
        }
    }

    pub fn next(&self, series: &str, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Off => None,
            Self::Every { period, .. } => self.previous(series, now)?.checked_add(Duration::from_secs(*period)).ok(),
            Self::Cron(cron) => Some(cron.find_next_occurrence(&now.to_zoned(TimeZone::UTC), false).ok()?.timestamp()),
        }
    }

    /// The time between the runs on either side of `now`.
    pub fn period(&self, now: Timestamp) -> Option<Duration> {
        Some(self.next("", now)?.duration_since(self.previous("", now)?).unsigned_abs())
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().trim_matches(['"', '\'']).trim_start_matches('@').to_lowercase();
        let interval = || {
            let span = SpanParser::new().parse_span(text.trim_start_matches("every").trim()).ok()?;
            let period = u64::try_from(span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.as_secs()).ok()?;
            (1..=366 * DAY).contains(&period).then_some(Self::Every { period, start: 0, spread: period })
        };
        // A line such as that for 30 February would never run.
        let cron =
            || Some(Self::Cron(text.parse::<Cron>().ok()?.into())).filter(|it| it.period(Timestamp::now()).is_some());
        match text.as_str() {
            "nightly" | "daily" => Some(Self::Every { period: DAY, start: HOUR, spread: 3 * HOUR }),
            "hourly" => Some(Self::Every { period: HOUR, start: 0, spread: HOUR }),
            // The epoch began on a Thursday, and this is Sunday.
            "weekly" => Some(Self::Every { period: 7 * DAY, start: 3 * DAY + HOUR, spread: 3 * HOUR }),
            "never" | "none" => Some(Self::Off),
            _ if parse_switch(&text) == Some(false) => Some(Self::Off),
            _ => interval().or_else(cron),
        }
        .ok_or(Error::BadParameter { name: Policy::SCHEDULE.into(), expected: Self::SYNTAX })
    }
}

/// Like restic's `--keep-daily` and its kin: the last backup of each of the last so many days that have one.
#[derive(Clone, Debug, PartialEq)]
pub struct Retention(Vec<(usize, &'static str)>);

impl Retention {
    const SYNTAX: &str =
        "counts of last, hourly, daily, weekly, monthly or yearly, as in \"7 daily, 4 weekly\", or all";

    /// Each rule, with the format in which two times of one of its periods are equal.
    const RULES: [(&str, &str); 6] = [
        ("last", "%s.%f"),
        ("hourly", "%F %H"),
        ("daily", "%F"),
        ("weekly", "%G %V"),
        ("monthly", "%Y %m"),
        ("yearly", "%Y"),
    ];

    /// The latest is always among them.
    pub fn kept(&self, times: &BTreeSet<Timestamp>) -> BTreeSet<Timestamp> {
        let mut kept = BTreeSet::from_iter(times.last().copied());
        for &(count, format) in &self.0 {
            let mut latest_first: Vec<_> = times.iter().rev().copied().collect();
            latest_first.dedup_by_key(|time| time.strftime(format).to_string());
            kept.extend(latest_first.into_iter().take(count));
        }
        kept
    }
}

impl FromStr for Retention {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The count may come first or last, and one by itself is of the last backups.
        let rule = |part: &str| {
            let word = part.trim_matches(|c: char| c.is_ascii_digit() || " =:".contains(c));
            let count = part.replacen(word, "", 1).trim_matches([' ', '=', ':']).parse().ok()?;
            let (_, format) =
                Self::RULES.iter().find(|(name, _)| *name == if word.is_empty() { "last" } else { word })?;
            Some((count, *format))
        };
        let text = text.trim().trim_matches(['"', '\'']).to_lowercase();
        let rules: Option<Vec<_>> = match text.as_str() {
            "all" | "forever" => Some(vec![(usize::MAX, Self::RULES[0].1)]),
            _ => text.split([',', ';']).map(str::trim).filter(|part| !part.is_empty()).map(rule).collect(),
        };
        let rules = rules.filter(|rules| rules.iter().any(|(count, _)| *count > 0));
        rules.map(Self).ok_or(Error::BadParameter { name: Policy::KEEP.into(), expected: Self::SYNTAX })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn at(text: &str) -> Timestamp {
        format!("{text}Z").parse().unwrap()
    }

    #[test]
    fn nightly_runs_are_spread_from_one_to_four() {
        let (nightly, noon) = ("Nightly\n".parse::<Schedule>().unwrap(), at("2027-03-10T12:00"));
        let times: BTreeSet<_> = (0..200).map(|series| nightly.previous(&series.to_string(), noon).unwrap()).collect();

        assert!(times.len() > 190);
        assert!((at("2027-03-10T01:00")..at("2027-03-10T01:10")).contains(times.first().unwrap()));
        assert!((at("2027-03-10T03:50")..at("2027-03-10T04:00")).contains(times.last().unwrap()));
    }

    #[test]
    fn a_schedule_is_read_as_people_write_it() {
        let now = at("2027-03-10T12:00:00.5");
        let period = |text: &str| text.parse::<Schedule>().map(|it| it.period(now).map(|it| it.as_secs())).ok();

        for text in ["6h", "every 6 hours", "@every 360m", "\"0 */6 * * *\""] {
            assert_eq!(period(text), Some(Some(6 * HOUR)), "{text}");
        }
        assert_eq!(period("2 days"), Some(Some(2 * DAY)));
        assert_eq!([period("OFF"), period("false")], [Some(None); 2]);
        for bad in ["", "6", "true", "0s", "-1h", "0 0 30 2 *", "61 * * * *", "nightyl"] {
            assert_eq!(period(bad), None, "{bad}");
        }
        let cron = "30 2 * * *".parse::<Schedule>().unwrap();
        assert_eq!(
            [cron.previous("", now), cron.next("", now)],
            ["2027-03-10T02:30", "2027-03-11T02:30"].map(at).map(Some)
        );
        let sunday = "weekly".parse::<Schedule>().unwrap().previous("a", now).unwrap();
        assert_eq!(sunday.strftime("%F").to_string(), "2027-03-07");
    }

    #[test]
    fn retention_keeps_the_last_of_each_period() {
        let nightly: BTreeSet<_> =
            (0..100).map(|day| at("2027-01-01T02:00") + Duration::from_secs(day * DAY)).collect();

        let kept = "2 daily, weekly=2, 3monthly".parse::<Retention>().unwrap().kept(&nightly);

        let days: Vec<_> = kept.iter().map(|time| time.strftime("%m-%d").to_string()).collect();
        assert_eq!(days, ["02-28", "03-31", "04-04", "04-09", "04-10"]);
        assert_eq!("all".parse::<Retention>().unwrap().kept(&nightly), nightly);
        assert_eq!("3".parse::<Retention>().unwrap().kept(&nightly).len(), 3);
        for bad in ["", "0", "7d", "7 days", "daily", "7 daily 4 weekly", "1 daily 2", "-1"] {
            assert!(bad.parse::<Retention>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_run_is_due_once_in_each_period(series in "[a-z]{8}", period in 1..1_000_000u64, now in 0..4_000_000_000i64) {
            let (schedule, now) = (format!("{period}s").parse::<Schedule>().unwrap(), Timestamp::from_second(now).unwrap());
            let (previous, next) = (schedule.previous(&series, now).unwrap(), schedule.next(&series, now).unwrap());

            prop_assert!(previous <= now && now < next);
            prop_assert_eq!(schedule.previous(&series, next - Duration::from_secs(1)), Some(previous));
            prop_assert_eq!(schedule.previous(&series, next), Some(next));
        }
    }
}
