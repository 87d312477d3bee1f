//! Recurring tasks: their definitions, and which instants those mean.

mod dialects;
mod expression;
mod field;
mod missed;
mod timetable;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use missed::{CLOCK_STEP_MS, Firing, Missed, Uptime};
pub use timetable::Timetable;

use super::time::parse_zone;
use super::{Invalid, MAX_ID_BYTES, NewTask, check_length, check_name};
use expression::Schedule;

/// A recurring task.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Cron {
    pub name: String,
    /// Five fields, six with seconds first, or seven with a year last; or an interval such as `@every 90m`.
    pub expression: String,
    /// An IANA name.
    #[serde(rename = "tz")]
    pub zone: String,
    pub missed: Missed,
    pub executor: String,
    #[cfg_attr(feature = "daemon", schema(value_type = Value))]
    pub param: Box<RawValue>,
}

impl Cron {
    /// Repeats the task's executor and `param`. It is in UTC, unless [`zone`](Self::zone) or a `CRON_TZ=` in front of
    /// the expression says otherwise.
    pub fn new(name: impl Into<String>, expression: impl Into<String>, task: NewTask) -> Self {
        let (NewTask { executor, param, .. }, expression) = (task, expression.into());
        let zone = expression::split_zone(&expression).0.unwrap_or("UTC").into();
        Self { name: name.into(), expression, zone, missed: Missed::Latest, executor, param }
    }

    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Says why ondue would refuse this as a new cron. Beyond what [`timetable`](Self::timetable) refuses, that is an
    /// expression that other schedulers read in different ways.
    pub fn check(&self) -> Result<(), Invalid> {
        self.timetable()?;
        parse_zone(&self.zone)?;
        dialects::check(expression::split_zone(&self.expression).1)
    }

    /// Gives its times, or says why it has none. An expression that an earlier release stored keeps its meaning here,
    /// even if [`check`](Self::check) refuses it.
    pub fn timetable(&self) -> Result<Timetable, Invalid> {
        check_name("cron", &self.name)?;
        self.task().check()?;
        check_length("cron expression", self.expression.len(), MAX_ID_BYTES)?;
        let (own_zone, expression) = expression::split_zone(&self.expression);
        // Format 1 stored this name, and read it as UTC.
        let zone = if self.zone.trim().eq_ignore_ascii_case("Etc/Unknown") { "UTC" } else { &self.zone };
        let (schedule, zone) = (Schedule::parse(expression)?, parse_zone(zone)?);
        match own_zone {
            Some(name) if parse_zone(name)?.iana_name() != zone.iana_name() => Err(Invalid(format!(
                "the cron expression names the zone {name}, but tz is {}: give only one of them",
                self.zone.trim()
            ))),
            _ => Ok(Timetable::new(schedule, zone)),
        }
    }

    /// Whether the daemons of stored format 1 can read it. They have only the system's zones, so this machine's stand in.
    pub(crate) fn fits_format_1(&self) -> bool {
        expression::parse_as_format_1(&self.expression).is_some() && jiff::tz::TimeZone::get(self.zone.trim()).is_ok()
    }

    pub(crate) fn task(&self) -> NewTask {
        NewTask::raw(&self.executor, self.param.clone())
    }
}

#[cfg(test)]
fn timetable(expression: &str, zone: &str) -> Timetable {
    Cron::new("c", expression, NewTask::new("e", &()).unwrap()).zone(zone).timetable().unwrap()
}
