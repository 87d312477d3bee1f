//! Recurring tasks in Redis. Any daemon may fire one: a compare-and-set of its next time picks the winner.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::json;

use super::script::script;
use super::{BATCH_BYTES, BATCH_TASKS, Queue, Result, record};
use crate::task::cron::{CLOCK_STEP_MS, Cron, Firing, Uptime};
use crate::task::time::{LAST_MS, zoned};
use crate::task::{Invalid, Key, NewTask};

type ByName<T> = BTreeMap<String, T>;

/// A recurring task and when it next falls due.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct StoredCron {
    #[serde(flatten)]
    pub cron: Cron,
    pub next_ms: Option<u64>,
    /// The expression in words. It is null if this release cannot read the expression or the zone.
    pub meaning: Option<String>,
    /// How many occurrences its `missed` policy has left out since the name was first added.
    pub skipped: u64,
}

impl StoredCron {
    fn read(name: &str, definition: &[u8], next: Option<f64>, skipped: Option<&String>) -> Result<Self> {
        let cron = read_definition(name, definition)?;
        Ok(Self {
            next_ms: next.map(|ms| ms as u64),
            meaning: cron.timetable().ok().map(|timetable| timetable.meaning()),
            skipped: skipped.and_then(|count| count.parse().ok()).unwrap_or(0),
            cron,
        })
    }
}

fn read_definition(name: &str, definition: &[u8]) -> Result<Cron, Invalid> {
    serde_json::from_slice(definition)
        .map_err(|error| Invalid(format!("the cron {name} is damaged in Redis, so add it again or remove it: {error}")))
}

impl Queue {
    /// Stores a recurring task in place of any with its name, and returns whether there was one.
    /// Storing the same definition again changes nothing, so it is safe at every deployment.
    ///
    /// While daemons of an older release serve the queue, an expression that they cannot read is refused with
    /// [`Error::OlderFormat`](super::Error::OlderFormat).
    pub async fn set_cron(&self, cron: &Cron) -> Result<bool> {
        let (timetable, now_ms) = (cron.timetable()?, self.now_ms().await?);
        let definition = serde_json::to_vec(cron).expect("plain data");
        let never = || Invalid(format!("the cron expression {:?} never occurs from now on", cron.expression));
        let next = match cron.check().and_then(|()| timetable.after(now_ms).ok_or_else(never)) {
            Ok(next) => next,
            // It may have been stored before its last occurrence, or by a release that accepted it.
            Err(refusal) => {
                let (stored,): (Option<Vec<u8>>,) =
                    self.query(redis::pipe().hget(self.keys.of("crons"), &cron.name)).await?;
                return if stored == Some(definition) { Ok(true) } else { Err(refusal.into()) };
            }
        };
        let mut call = script!(Grow, "set_cron").with_receipt().durable().in_any_format(cron.fits_format_1());
        let request =
            json!({ "name": cron.name, "definition": call.bytes(&definition), "next": next, "read_ms": now_ms });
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
        read.hgetall(self.keys.of("cron-skips"));
        let (definitions, times, skips): (ByName<Vec<u8>>, ByName<f64>, ByName<String>) = self.query(&read).await?;
        let stored = |(name, definition): (&String, &Vec<u8>)| {
            StoredCron::read(name, definition, times.get(name).copied(), skips.get(name))
        };
        definitions.iter().map(stored).collect()
    }

    /// The recurring task with this name.
    pub async fn cron(&self, name: &str) -> Result<Option<StoredCron>> {
        let mut read = redis::pipe();
        read.hget(self.keys.of("crons"), name).zscore(self.keys.of("cron-times"), name);
        read.hget(self.keys.of("cron-skips"), name);
        let (definition, next, skipped): (Option<Vec<u8>>, Option<f64>, Option<String>) = self.query(&read).await?;
        definition.map(|definition| StoredCron::read(name, &definition, next, skipped.as_ref())).transpose()
    }
}

/// One batch of the crons that a daemon must deal with.
#[derive(Deserialize)]
pub struct DueCrons {
    pub now_ms: u64,
    pub has_more: bool,
    /// The first time of any cron that is not yet due.
    pub next_ms: Option<u64>,
    uptimes: Vec<Uptime>,
    crons: Vec<DueCron>,
}

/// In bytes, since one that is damaged must not make its batch unreadable.
#[derive(Deserialize)]
struct DueCron {
    name: ByteBuf,
    definition: ByteBuf,
    /// Its next time as Redis prints it. It is empty if there is none.
    time: String,
    /// When that was worked out. It is there only if the clock has since gone back to before then.
    set_ms: Option<u64>,
}

/// What became of a batch of crons.
#[derive(Default)]
pub struct FiredCrons {
    /// Those that this call moved on, each with the number of occurrences that its policy left out.
    pub moved: Vec<(String, u64)>,
    /// Those that cannot fire, and why.
    pub failed: Vec<(String, Invalid)>,
    /// How many were set back to an earlier time, because the clock had gone back.
    pub rewound: usize,
    /// How many are still due, because they failed or have more occurrences than their share of the batch.
    pub still_due: usize,
    /// The earliest next time of those that did not fail.
    pub next_ms: Option<u64>,
}

/// What is to be written for one cron.
struct Plan<'a> {
    read: &'a DueCron,
    firing: Firing,
    /// What each occurrence becomes. A cron that is only set back has none.
    task: Option<NewTask>,
    /// Whether one that has run runs again when the clock repeats itself.
    repeats: bool,
    /// One for each occurrence.
    headers: Vec<Vec<u8>>,
}

impl DueCron {
    fn name(&self) -> String {
        String::from_utf8_lossy(&self.name).into_owned()
    }

    fn next_ms(&self) -> Option<u64> {
        self.time.parse().ok().map(|ms: f64| (ms.ceil() as u64).min(LAST_MS))
    }

    /// The crons of a batch share its room equally, so that one with a long backlog holds up no other.
    fn plan_occurrences(
        &self,
        queue: &str,
        now_ms: u64,
        uptimes: &[Uptime],
        sharers: usize,
    ) -> Result<Plan<'_>, Invalid> {
        let cron = read_definition(&self.name(), &self.definition)?;
        let (timetable, mut task, param_bytes) = (cron.timetable()?, cron.task(), cron.param.get().len());
        let most = ((BATCH_BYTES / param_bytes).min(BATCH_TASKS) / sharers).max(1);
        let firing = timetable.due(cron.missed, self.next_ms().unwrap_or(now_ms), now_ms, uptimes, most);
        // An occurrence that a failover has made Redis forget is made again with the same idempotency key.
        let origin = Key::derived(&[
            b"cron",
            queue.as_bytes(),
            &self.name,
            task.executor.as_bytes(),
            task.param.get().as_bytes(),
        ]);
        let header = |at_ms: &u64| {
            task.origin = Some(Key::derived(&[&origin.0, &at_ms.to_be_bytes()]));
            record::header(&task, Key::next(), param_bytes, None)
        };
        let headers = firing.times.iter().map(header).collect();
        Ok(Plan { read: self, firing, task: Some(task), repeats: timetable.runs_through_repeats(now_ms), headers })
    }

    /// One that cannot be read keeps its time. It is still written, or it would be the first of every batch.
    fn plan_rewinding(&self, set_ms: u64, from_ms: u64) -> Plan<'_> {
        let timetable = read_definition(&self.name(), &self.definition).and_then(|cron| cron.timetable());
        let next_ms = timetable.map_or(self.next_ms(), |timetable| timetable.rewound(self.next_ms(), set_ms, from_ms));
        Plan {
            read: self,
            firing: Firing { next_ms, ..Firing::default() },
            task: None,
            repeats: false,
            headers: Vec::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Fired,
    /// Another daemon was first, or it has a new definition.
    Changed,
    /// Its executor's due set is a key of another type.
    Blocked,
}

#[doc(hidden)]
impl Queue {
    /// Tells Redis of the caller's uptime, and reads a batch of due crons, passing over the first `offset` of them.
    pub async fn due_crons(&self, uptime: Uptime, offset: usize) -> Result<DueCrons> {
        let request = json!({ "uptime": uptime, "offset": offset, "step_ms": CLOCK_STEP_MS });
        script!(Drain, "due_crons").send(self, &request).await
    }

    /// Makes tasks of a batch's occurrences in one call. `uptime` is the caller's, up to when the batch was read.
    pub async fn fire_crons(&self, due: &DueCrons, uptime: Uptime) -> Result<FiredCrons> {
        let uptimes = [due.uptimes.as_slice(), &[uptime]].concat();
        // A step back is noticed a moment after it happens, and an occurrence may have fallen in that moment.
        let stepped_to_ms = uptime.since_ms.max(due.now_ms.saturating_sub(CLOCK_STEP_MS));
        let (mut fired, mut plans) = (FiredCrons::default(), Vec::new());
        for cron in &due.crons {
            match cron.set_ms {
                Some(set_ms) => plans.push(cron.plan_rewinding(set_ms, stepped_to_ms)),
                None => match cron.plan_occurrences(self.name(), due.now_ms, &uptimes, due.crons.len()) {
                    Ok(plan) => plans.push(plan),
                    Err(why) => fired.failed.push((cron.name(), why)),
                },
            }
        }
        let outcomes = if plans.is_empty() { Vec::new() } else { self.send_plans(&plans, due.now_ms).await? };
        for (Plan { read, firing, .. }, outcome) in plans.iter().zip(outcomes) {
            match outcome {
                Outcome::Blocked => {
                    let why = "the key of its executor's due set holds something other than a sorted set";
                    fired.failed.push((read.name(), Invalid(why.into())));
                    continue;
                }
                Outcome::Changed => {}
                Outcome::Fired if read.set_ms.is_some() => {
                    fired.rewound += usize::from(firing.next_ms != read.next_ms())
                }
                Outcome::Fired => fired.moved.push((read.name(), firing.skipped)),
            }
            fired.still_due += usize::from(read.set_ms.is_none() && firing.next_ms.is_some_and(|ms| ms <= due.now_ms));
            fired.next_ms = fired.next_ms.into_iter().chain(firing.next_ms).min();
        }
        fired.still_due += fired.failed.len();
        Ok(fired)
    }

    async fn send_plans(&self, plans: &[Plan<'_>], read_ms: u64) -> Result<Vec<Outcome>> {
        let mut call = script!(Drain, "fire_crons");
        // A resend finds that the crons have changed, so without the first answer the skips would not be reported.
        if plans.iter().any(|plan| plan.firing.skipped > 0) {
            call = call.with_receipt();
        }
        let mut crons = Vec::new();
        for Plan { read, firing, task, repeats, headers } in plans {
            let name = read.name();
            let occurrence = |(at, header): (&u64, _)| {
                let instant = zoned(*at, &jiff::tz::TimeZone::UTC).timestamp();
                json!({ "id": format!("cron:{name}:{instant}"), "header": header, "at": at })
            };
            let headers = headers.iter().map(|header| call.bytes(header));
            let occurrences: Vec<_> = firing.times.iter().zip(headers).map(occurrence).collect();
            let mut cron = json!({
                "name": call.bytes(&read.name),
                "definition": call.bytes(&read.definition),
                "time": call.bytes(read.time.as_bytes()),
                "occurrences": occurrences,
                "skipped": firing.skipped,
                "repeats": repeats,
            });
            if let Some(NewTask { executor, param, .. }) = task {
                call.executor(executor);
                (cron["executor"], cron["payload"]) = (json!(executor), call.bytes(param.get().as_bytes()).into());
            }
            if let Some(next_ms) = firing.next_ms {
                cron["next"] = next_ms.into();
            }
            crons.push(cron);
        }
        call.send(self, &json!({ "read_ms": read_ms, "crons": crons })).await
    }
}
