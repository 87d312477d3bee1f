//! The flags that choose tasks, and those that give a due time.

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;

use crate::task::request::parse_when;
use crate::task::time::{local_zone, parse_past, parse_zone};
use crate::{Filter, State, When};

#[derive(clap::Args)]
#[group(id = "filter")]
#[command(next_help_heading = "Filter")]
pub struct FilterFlags {
    /// In this state; give several with commas
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(State::ALL.map(State::as_str)).try_map(|state| state.parse::<State>()))]
    state: Vec<State>,
    /// Of this executor
    #[arg(long, value_name = "NAME")]
    executor: Option<String>,
    /// With this text in the id, group, param or original message; * stands for anything
    #[arg(long = "match", value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pattern: Option<String>,
    /// Finished, or else due, at or after this time, or this long ago
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Finished, or else due, at or before this time, or this long ago
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Last run by the component whose SHA-256 starts like this
    #[arg(long, value_name = "HEX")]
    digest: Option<String>,
}

impl FilterFlags {
    pub fn filter(&self, now_ms: u64) -> anyhow::Result<Filter> {
        let time = |text: &Option<String>| {
            text.as_deref().map(|text| parse_past(text, now_ms, Some(&local_zone()))).transpose()
        };
        Ok(Filter {
            states: self.state.clone(),
            executor: self.executor.clone(),
            pattern: self.pattern.clone(),
            since_ms: time(&self.since).context("--since")?,
            until_ms: time(&self.until).context("--until")?,
            digest: self.digest.clone(),
        })
    }
}

#[derive(clap::Args)]
pub struct DueFlags {
    /// Due after this long, such as 90s, 1h30m or "2 days"
    #[arg(long = "in", value_name = "DURATION", conflicts_with = "at")]
    delay: Option<String>,
    /// Due at this time: RFC 3339, "2027-03-01 09:00", or epoch seconds or milliseconds
    #[arg(long, value_name = "TIME")]
    at: Option<String>,
    /// The IANA zone of a time without an offset [default: this machine's]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
}

impl DueFlags {
    pub fn zone(&self) -> anyhow::Result<TimeZone> {
        Ok(self.tz.as_deref().map(parse_zone).transpose()?.unwrap_or_else(local_zone))
    }

    pub fn when(&self) -> anyhow::Result<Option<When>> {
        parse_when(self.delay.as_deref(), self.at.as_deref(), None, Some(&self.zone()?))
            .map_err(|error| anyhow::anyhow!("--{error}"))
    }
}
