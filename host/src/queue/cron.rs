//! Recurring tasks in Redis. Any daemon may fire one: a compare-and-set of its next time picks the winner.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use serde_json::json;

use super::script::script;
use super::{BATCH_BYTES, BATCH_TASKS, Queue, Result, record};
use crate::task::cron::Cron;
use crate::task::{Invalid, Key};

/// A recurring task and when it next falls due.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct StoredCron {
    #[serde(flatten)]
    pub cron: Cron,
    pub next_ms: Option<u64>,
}

impl Queue {
    /// Stores a recurring task in place of any with its name, and returns whether there was one.
    /// Storing the same definition again changes nothing, so it is safe at every deployment.
    pub async fn set_cron(&self, cron: &Cron) -> Result<bool> {
        let next = cron.timetable()?.after(self.now_ms().await?);
        let next = next.ok_or_else(|| Invalid(format!("the cron expression {:?} never occurs", cron.expression)))?;
        let definition = serde_json::to_vec(cron).expect("plain data");
        let mut call = script!(Grow, "set_cron").with_receipt().durable().in_any_format(true);
        let request = json!({ "name": cron.name, "definition": call.bytes(&definition), "next": next });
        call.send(self, &request).await
    }

    /// Returns whether there was one. The tasks that it has made stay.
    pub async fn remove_cron(&self, name: &str) -> Result<bool> {
        script!(Drain, "set_cron")
            .in_any_format(true)
            .with_receipt()
            .durable()
            .send(self, &json!({ "name": name }))
            .await
    }

    /// The recurring tasks, by name.
    pub async fn crons(&self) -> Result<Vec<StoredCron>> {
        let mut read = redis::pipe();
        read.hgetall(self.keys.of("crons")).zrange_withscores(self.keys.of("cron-times"), 0, -1);
        let (definitions, times): (BTreeMap<String, String>, HashMap<String, f64>) = self.query(&read).await?;
        let stored = |(name, definition): (&String, &String)| {
            Ok(StoredCron { cron: read_definition(name, definition)?, next_ms: times.get(name).map(|ms| *ms as u64) })
        };
        definitions.iter().map(stored).collect()
    }

    /// The recurring task with this name.
    pub async fn cron(&self, name: &str) -> Result<Option<StoredCron>> {
        let mut read = redis::pipe();
        read.hget(self.keys.of("crons"), name).zscore(self.keys.of("cron-times"), name);
        let (definition, next): (Option<String>, Option<f64>) = self.query(&read).await?;
        let cron = definition.map(|definition| read_definition(name, &definition)).transpose()?;
        Ok(cron.map(|cron| StoredCron { cron, next_ms: next.map(|ms| ms as u64) }))
    }

    /// The names and next times of the recurring tasks that are due by `until_ms`, soonest first.
    #[doc(hidden)]
    pub async fn crons_due(&self, until_ms: u64) -> Result<Vec<(String, u64)>> {
        let mut read = redis::pipe();
        read.zrangebyscore_withscores(self.keys.of("cron-times"), "-inf", until_ms);
        let (due,): (Vec<(String, f64)>,) = self.query(&read).await?;
        Ok(due.into_iter().map(|(name, ms)| (name, ms as u64)).collect())
    }

    /// Adds the occurrences from `from_ms` to `now_ms`, or one batch of them.
    #[doc(hidden)]
    pub async fn fire_cron(&self, name: &str, from_ms: u64, now_ms: u64) -> Result<()> {
        let (definition,): (Option<String>,) = self.query(redis::pipe().hget(self.keys.of("crons"), name)).await?;
        let Some(definition) = definition else { return Ok(()) };
        let cron = read_definition(name, &definition)?;
        let (timetable, task) = (cron.timetable()?, cron.task());
        let param = task.param.get().as_bytes();
        let times = timetable.due(cron.missed, from_ms, now_ms, (BATCH_BYTES / param.len()).clamp(1, BATCH_TASKS));
        let headers: Vec<Vec<u8>> =
            times.iter().map(|_| record::header(&task, Key::next(), param.len(), None)).collect();

        let mut call = script!(Drain, "fire_cron");
        call.executor(&cron.executor);
        let occurrence = |(at, header): (&u64, _)| {
            let instant = crate::task::time::zoned(*at, &jiff::tz::TimeZone::UTC).timestamp();
            json!({ "id": format!("cron:{name}:{instant}"), "header": header, "at": at })
        };
        let occurrences: Vec<_> =
            times.iter().zip(headers.iter().map(|header| call.bytes(header))).map(occurrence).collect();
        let mut request = json!({
            "name": name,
            "definition": call.bytes(definition.as_bytes()),
            "payload": call.bytes(param),
            "from": from_ms,
            "occurrences": occurrences,
        });
        if let Some(next) = timetable.after(times.last().copied().unwrap_or(now_ms)) {
            request["next"] = next.into();
        }
        call.send::<bool>(self, &request).await?;
        Ok(())
    }
}

fn read_definition(name: &str, definition: &str) -> Result<Cron, Invalid> {
    serde_json::from_str(definition).map_err(|error| Invalid(format!("the cron {name} is damaged in Redis: {error}")))
}
