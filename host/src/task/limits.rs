//! The limits on an executor that hold across all daemons.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::Invalid;
use super::time::parse_duration;

#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    pub at_most_once: bool,
    pub concurrency: Option<u32>,
    pub rate: Option<Rate>,
    pub group_concurrency: u32,
    pub group_rate: Option<Rate>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { at_most_once: false, concurrency: None, rate: None, group_concurrency: 1, group_rate: None }
    }
}

impl Limits {
    /// Whether a start depends on more than its own group having room.
    pub fn counts_starts(&self) -> bool {
        self.concurrency.is_some() || self.rate.is_some() || self.group_rate.is_some()
    }
}

/// At most `count` starts in any `period`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl FromStr for Rate {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let read = || {
            let (count, period) = text.split_once('/')?;
            let period = parse_duration(period).or_else(|_| parse_duration(&format!("1{}", period.trim()))).ok()?;
            Some(Self { count: count.trim().parse().ok()?, period }).filter(|rate| rate.count > 0 && !period.is_zero())
        };
        read().ok_or_else(|| Invalid(format!("{text:?} is not a rate: write it like 100/s, 600/min or 5/10s")))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:?}", self.count, self.period)
    }
}
