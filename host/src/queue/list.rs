//! Listing tasks: a cursor that walks each state's indexes in bounded steps.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::script::script;
use super::{BATCH_TASKS, Filter, Queue, Result};
use crate::task::member::Member;
use crate::task::time::{MILLIS_FROM, epoch_to_ms};
use crate::task::{Invalid, State, Task};

/// Tasks, and where the next ones are.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Page {
    pub tasks: Vec<Task>,
    /// `None` at the end.
    pub next: Option<Cursor>,
    /// How many tasks were looked at.
    pub scanned: u64,
}

/// A place in a listing. The default is the start; as text it can be kept and read back.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    index: Index,
    /// The score and member that were read last.
    after: Option<(f64, ByteBuf)>,
}

/// In the order of a listing. Finished tasks come newest first, and the others soonest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum Index {
    #[default]
    Running,
    Dead,
    Due,
    Lines,
    IncomingSeconds,
    IncomingMillis,
    History,
}

impl Index {
    const ALL: [Self; 7] =
        [Self::Running, Self::Dead, Self::Due, Self::Lines, Self::IncomingSeconds, Self::IncomingMillis, Self::History];

    fn states(self) -> &'static [State] {
        match self {
            Self::Running => &[State::Running],
            Self::Dead => &[State::Dead],
            Self::Due | Self::Lines => &[State::Scheduled],
            Self::IncomingSeconds | Self::IncomingMillis => &[State::Incoming],
            Self::History => &[State::Done, State::Cancelled],
        }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&data_encoding::BASE64URL_NOPAD.encode(&rmp_serde::to_vec(self).map_err(|_| fmt::Error)?))
    }
}

impl FromStr for Cursor {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bytes = data_encoding::BASE64URL_NOPAD.decode(text.as_bytes()).ok();
        let cursor = bytes.and_then(|bytes| rmp_serde::from_slice::<Self>(&bytes).ok());
        let is_sound = |cursor: &Self| cursor.after.as_ref().is_none_or(|(score, _)| !score.is_nan());
        cursor.filter(is_sound).ok_or_else(|| Invalid("the cursor is not one that a listing gave".into()))
    }
}

type Entry = (f64, ByteBuf);

impl Queue {
    /// Up to `limit` tasks that match, from the cursor on: running, dead, scheduled, incoming, then the history.
    /// A task that changes state during a listing may be missed or seen twice.
    pub async fn list(&self, filter: &Filter, from: Cursor, limit: usize) -> Result<Page> {
        let mut page = Page { next: Some(from), ..Page::default() };
        while page.tasks.len() < limit
            && let Some(from) = page.next.take()
        {
            let step = self.scan(filter, from, limit - page.tasks.len()).await?;
            page.tasks.extend(step.tasks);
            page.scanned += step.scanned;
            page.next = step.next;
        }
        Ok(page)
    }

    /// One bounded step of [`list`](Self::list). It may find nothing and still have a next page.
    pub async fn scan(&self, filter: &Filter, from: Cursor, limit: usize) -> Result<Page> {
        filter.check()?;
        let wanted = |index: &Index| index.states().iter().any(|state| filter.takes(*state));
        let mut indexes = Index::ALL.into_iter().skip_while(|index| *index != from.index).filter(wanted);
        let Some(index) = indexes.next() else { return Ok(Page::default()) };
        let entries = self.entries(index, filter, from.after.as_ref().filter(|_| index == from.index)).await?;
        if entries.is_empty() {
            return Ok(Page { next: indexes.next().map(|index| Cursor { index, after: None }), ..Page::default() });
        }

        let tasks = match index {
            Index::IncomingSeconds | Index::IncomingMillis => {
                entries.iter().map(|entry| Some(incoming_task(entry))).collect()
            }
            _ => {
                let id = |member| {
                    if index == Index::Lines { read_place(member).map_or(member, |(_, id)| id) } else { member }
                };
                let ids: Vec<String> =
                    entries.iter().map(|(_, member)| String::from_utf8_lossy(id(member)).into_owned()).collect();
                self.read_some(&ids).await?
            }
        };
        let mut page = Page::default();
        for (task, entry) in tasks.into_iter().zip(entries) {
            page.scanned += 1;
            page.next = Some(Cursor { index, after: Some(entry) });
            page.tasks.extend(task.filter(|task| index.states().contains(&task.state) && filter.matches(task)));
            if page.tasks.len() >= limit {
                break;
            }
        }
        Ok(page)
    }

    async fn entries(&self, index: Index, filter: &Filter, after: Option<&Entry>) -> Result<Vec<Entry>> {
        // No member is empty, so an empty one stands before all with its score.
        let start = |score: f64| after.cloned().unwrap_or((score, ByteBuf::new()));
        let mut entries = match index {
            Index::Running => self.running(after).await?,
            Index::Due => self.due_entries(filter, after).await?,
            Index::Lines => {
                let places = self.places_in_line(
                    filter.executor.as_deref(),
                    after.map(|(_, place)| place.as_slice()),
                    BATCH_TASKS,
                );
                places.await?.into_iter().map(|place| (0.0, place.into())).collect()
            }
            Index::IncomingSeconds => self.page("incoming", false, after, BATCH_TASKS).await?,
            Index::IncomingMillis => self.page("incoming", false, Some(&start(MILLIS_FROM)), BATCH_TASKS).await?,
            Index::Dead | Index::History => {
                let newest = start(filter.until_ms.map_or(f64::INFINITY, |until| until as f64 + 1.0));
                self.page(if index == Index::Dead { "dead" } else { "history" }, true, Some(&newest), BATCH_TASKS)
                    .await?
            }
        };
        entries.retain(|(score, _)| match index {
            Index::IncomingSeconds => *score < MILLIS_FROM,
            Index::Dead | Index::History => *score >= filter.since_ms.unwrap_or(0) as f64,
            _ => true,
        });
        Ok(entries)
    }

    async fn running(&self, after: Option<&Entry>) -> Result<Vec<Entry>> {
        let (claims,): (Vec<Vec<u8>>,) = self.query(redis::pipe().hvals(self.keys.of("claims"))).await?;
        let claims =
            claims.iter().filter_map(|claim| rmp_serde::from_slice::<(String, bool, Vec<ByteBuf>)>(claim).ok());
        let mut ids: Vec<ByteBuf> =
            claims.flat_map(|(_, _, ids)| ids).filter(|id| after.is_none_or(|(_, last)| id > last)).collect();
        ids.sort();
        ids.dedup();
        Ok(ids.into_iter().take(BATCH_TASKS).map(|id| (0.0, id)).collect())
    }

    /// Merges the executors' due sets.
    async fn due_entries(&self, filter: &Filter, after: Option<&Entry>) -> Result<Vec<Entry>> {
        let executors: Vec<String> = match &filter.executor {
            Some(executor) => vec![executor.clone()],
            None => self.scheduled_executors().await?,
        };
        let each = (BATCH_TASKS / executors.len().max(1)).max(8);
        let pages =
            executors.iter().map(async |executor| self.page(&format!("due:{executor}"), false, after, each).await);
        let pages = futures_util::future::try_join_all(pages).await?;
        let order = |a: &Entry, b: &Entry| a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1));
        // Past the end of a full page, that executor's next entries are unknown.
        let known_until = pages
            .iter()
            .filter(|page| page.len() >= each)
            .filter_map(|page| page.last())
            .min_by(|a, b| order(a, b))
            .cloned();
        let mut entries: Vec<Entry> = pages.into_iter().flatten().collect();
        entries.retain(|entry| known_until.as_ref().is_none_or(|last| order(entry, last).is_le()));
        entries.sort_by(order);
        entries.truncate(BATCH_TASKS);
        Ok(entries)
    }

    async fn page(&self, index: &str, reverse: bool, after: Option<&Entry>, most: usize) -> Result<Vec<Entry>> {
        let mut call = script!(Read, "page", []);
        if index != "incoming" {
            call.key(index.to_owned());
        }
        let mut request = serde_json::json!({ "index": index, "reverse": reverse, "most": most });
        if let Some((score, member)) = after {
            request["score"] = score.to_string().into();
            request["member"] = call.bytes(member).into();
        }
        Ok(scored(call.send(self, &request).await?).collect())
    }

    pub(super) async fn places_in_line(
        &self,
        executor: Option<&str>,
        after: Option<&[u8]>,
        most: usize,
    ) -> Result<Vec<Vec<u8>>> {
        let (first, last) = match executor {
            Some(executor) => (format!("[{executor}\0"), format!("({executor}\u{1}")),
            None => ("-".into(), "+".into()),
        };
        let from = after.map_or(first.into_bytes(), |place| [b"(", place].concat());
        let (places,) =
            self.query(redis::pipe().zrangebylex_limit(self.keys.of("lines"), from, last, 0, most as isize)).await?;
        Ok(places)
    }
}

/// Pairs up a reply of `WITHSCORES`.
pub(super) fn scored(items: Vec<ByteBuf>) -> impl Iterator<Item = Entry> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || {
        let member = items.next()?;
        Some((str::from_utf8(&items.next()?).ok()?.parse().ok()?, member))
    })
}

/// The due time and id in a member of `lines`.
pub(super) fn read_place(place: &[u8]) -> Option<(u64, &[u8])> {
    use bytes::Buf;
    let mut rest = &place[place.iter().position(|byte| *byte == 0)? + 1..];
    let line_length = rest.try_get_u16().ok()?;
    rest = rest.get(line_length.into()..)?;
    Some((rest.try_get_uint(6).ok()?, rest.get(16..)?))
}

fn incoming_task((score, bytes): &Entry) -> Task {
    let member = Member { bytes: bytes.to_vec(), score: *score };
    let task = Task { state: State::Incoming, due_ms: epoch_to_ms(*score), ..Task::default() };
    let task = match member.decode().map(|message| message.task) {
        Ok(new) => {
            Task { id: new.id.unwrap_or_default(), executor: new.executor, param: new.param, group: new.group, ..task }
        }
        Err(error) => Task { error: Some(error.0), ..task },
    };
    Task { member: Some(member), ..task }
}
