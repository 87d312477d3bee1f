//! Listing tasks: a cursor that walks each state's indexes in bounded steps.

use std::fmt;
use std::str::FromStr;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::members::incoming_task;
use super::pages::{Entry, Merge, PageRequest};
use super::record::Place;
use super::{BATCH_TASKS, Filter, Queue, Result};
use crate::task::time::MILLIS_FROM;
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
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    index: Index,
    /// The score and member that were read last.
    after: Option<Entry>,
    /// For an index that is a set for each executor: the filter's executor, and what has been read ahead. A cursor that
    /// was text has none, and reads that again.
    #[serde(skip)]
    merge: Option<Box<(Option<String>, Merge)>>,
}

impl Cursor {
    pub(super) fn at(index: Index) -> Self {
        Self { index, ..Self::default() }
    }
}

impl PartialEq for Cursor {
    fn eq(&self, other: &Self) -> bool {
        (self.index, &self.after) == (other.index, &other.after)
    }
}

/// In the order of a listing. Finished tasks come newest first, and the others soonest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Index {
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
        self.scan_in(&Index::ALL, filter, from, limit).await
    }

    /// The same, through the indexes in this order.
    pub(super) async fn scan_in(&self, order: &[Index], filter: &Filter, from: Cursor, limit: usize) -> Result<Page> {
        filter.check()?;
        let wanted = |index: &Index| index.states().iter().any(|state| filter.takes(*state));
        let first = from.index;
        let mut indexes = order.iter().copied().skip_while(|index| *index != first).filter(wanted);
        let Some(index) = indexes.next() else { return Ok(Page::default()) };
        let mut cursor = if index == first { from } else { Cursor::at(index) };
        let entries = self.entries(filter, &mut cursor).await?;
        if entries.is_empty() {
            return Ok(Page { next: indexes.next().map(Cursor::at), ..Page::default() });
        }

        let tasks = match index {
            Index::IncomingSeconds | Index::IncomingMillis => {
                entries.iter().map(|entry| Some(incoming_task(entry))).collect()
            }
            _ => {
                let ids = entries.iter().map(|(_, member)| {
                    let place = (index == Index::Lines).then(|| Place::read(member)).flatten();
                    String::from_utf8_lossy(place.map_or(member, |place| place.id)).into_owned()
                });
                self.read_some(&ids.collect::<Vec<_>>(), false).await?
            }
        };
        let mut page = Page::default();
        for (task, entry) in tasks.into_iter().zip(entries) {
            page.scanned += 1;
            cursor.after = Some(entry);
            page.tasks.extend(task.filter(|task| index.states().contains(&task.state) && filter.matches(task)));
            if page.tasks.len() >= limit {
                break;
            }
        }
        Ok(Page { next: Some(cursor), ..page })
    }

    async fn entries(&self, filter: &Filter, cursor: &mut Cursor) -> Result<Vec<Entry>> {
        // No member is empty, so an empty one stands before all with its score.
        let start = match cursor.index {
            Index::IncomingMillis => Some(MILLIS_FROM),
            Index::Dead | Index::History => filter.until_ms.map(|until| until as f64 + 1.0),
            _ => None,
        };
        let after = cursor.after.clone().or(start.map(|score| (score, ByteBuf::new())));
        let after = after.as_ref();
        let page = async |index, reverse| {
            let pages = self.pages(&[PageRequest { index, after, most: BATCH_TASKS }], reverse, &[]).await;
            pages.map(|mut pages| pages.remove(0).entries)
        };
        let mut entries = match cursor.index {
            Index::Running => self.running(after).await?,
            Index::Lines => self.places(filter.executor.as_deref(), after).await?,
            Index::IncomingSeconds | Index::IncomingMillis => page(None, false).await?,
            Index::Dead => page(Some("dead"), true).await?,
            Index::Due | Index::History => {
                let kept = cursor.merge.take().filter(|kept| kept.0 == filter.executor);
                let mut merge = match kept {
                    Some(kept) => kept.1,
                    None => {
                        Merge::new(self.sets_of(cursor.index, filter).await?, cursor.index == Index::History, after)
                    }
                };
                let entries = merge.next_after(self, after).await?;
                cursor.merge = Some(Box::new((filter.executor.clone(), merge)));
                entries
            }
        };
        entries.retain(|(score, _)| match cursor.index {
            Index::IncomingSeconds => *score < MILLIS_FROM,
            Index::Dead | Index::History => *score >= filter.since_ms.unwrap_or(0) as f64,
            _ => true,
        });
        Ok(entries)
    }

    /// The names of the executors' due sets, or of their histories.
    async fn sets_of(&self, index: Index, filter: &Filter) -> Result<Vec<String>> {
        let executors = match &filter.executor {
            Some(executor) => vec![executor.clone()],
            None if index == Index::Due => self.scheduled_executors().await?,
            None => self.query::<(_,)>(redis::pipe().hkeys(self.keys.of("histories"))).await?.0,
        };
        let names = |kind| executors.iter().map(move |executor| format!("{kind}:{executor}"));
        // Until a queue is migrated, all its executors share one history.
        Ok(if index == Index::Due {
            names("due").collect()
        } else {
            names("history").chain(["history".into()]).collect()
        })
    }

    async fn running(&self, after: Option<&Entry>) -> Result<Vec<Entry>> {
        /// A map, or in format 1 an array of these three.
        #[derive(Deserialize, Default)]
        #[serde(default)]
        struct Claim {
            _executor: IgnoredAny,
            _at_most_once: IgnoredAny,
            ids: Vec<ByteBuf>,
        }
        let (claims,): (Vec<Vec<u8>>,) = self.query(redis::pipe().hvals(self.keys.of("claims"))).await?;
        let claims = claims.iter().filter_map(|claim| rmp_serde::from_slice::<Claim>(claim).ok());
        let mut ids: Vec<ByteBuf> =
            claims.flat_map(|claim| claim.ids).filter(|id| after.is_none_or(|(_, last)| id > last)).collect();
        ids.sort();
        ids.dedup();
        Ok(ids.into_iter().take(BATCH_TASKS).map(|id| (0.0, id)).collect())
    }

    async fn places(&self, executor: Option<&str>, after: Option<&Entry>) -> Result<Vec<Entry>> {
        let (first, last) = executor.map_or(("-".into(), "+".into()), Place::range_of);
        let from = after.map_or(first.into_bytes(), |(_, place)| [b"(", place.as_slice()].concat());
        let mut read = redis::pipe();
        read.zrangebylex_limit(self.keys.of("lines"), from, last, 0, BATCH_TASKS as isize);
        let (places,): (Vec<Vec<u8>>,) = self.query(&read).await?;
        Ok(places.into_iter().map(|place| (0.0, place.into())).collect())
    }
}
