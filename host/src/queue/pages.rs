//! Reading sorted sets in pages: one set, or many as if they were one.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde::Serialize;
use serde_bytes::ByteBuf;

use super::script::script;
use super::{BATCH_TASKS, Queue, Result};

/// A score and a member.
pub(super) type Entry = (f64, ByteBuf);

/// Finding the place in a set costs about as much as reading 16 of its entries, so this many make a call of 2 ms.
const SETS_IN_A_CALL: usize = 128;
const SMALLEST_PAGE: usize = 4;

pub(super) struct PageRequest<'a> {
    /// The key's name, or `None` for the producers' set.
    pub index: Option<&'a str>,
    pub after: Option<&'a Entry>,
    /// Redis may give a few more, or fewer if they are large.
    pub most: usize,
}

pub(super) struct Entries {
    pub entries: Vec<Entry>,
    pub has_ended: bool,
}

#[derive(Serialize)]
struct Request<'a> {
    reverse: bool,
    pages: Vec<serde_json::Value>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    containing: &'a [String],
}

/// Pairs up a reply of `WITHSCORES`.
pub(super) fn scored(items: Vec<ByteBuf>) -> impl Iterator<Item = Entry> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || {
        let member = items.next()?;
        Some((str::from_utf8(&items.next()?).ok()?.parse().ok()?, member))
    })
}

impl Queue {
    /// With texts in `containing`, a page has only the members with one of those, and the last one that was looked at.
    pub(super) async fn pages(
        &self,
        pages: &[PageRequest<'_>],
        reverse: bool,
        containing: &[String],
    ) -> Result<Vec<Entries>> {
        let mut call = script!(Read, "page");
        let pages = pages.iter().map(|&PageRequest { index, after, most }| {
            let mut page = serde_json::json!({ "most": most });
            if let Some(index) = index {
                call.key(index.to_owned());
                page["index"] = index.into();
            }
            if let Some((score, member)) = after {
                (page["score"], page["member"]) = (score.to_string().into(), call.bytes(member).into());
            }
            page
        });
        let request = Request { reverse, pages: pages.collect(), containing };
        let answers: Vec<(Vec<ByteBuf>, bool)> = call.send(self, &request).await?;
        Ok(answers
            .into_iter()
            .map(|(items, has_ended)| Entries { entries: scored(items).collect(), has_ended })
            .collect())
    }
}

/// An entry, ordered as the merge gives them.
#[derive(Debug, Clone, PartialEq)]
struct Position {
    entry: Entry,
    reverse: bool,
}

impl Eq for Position {}

impl Ord for Position {
    fn cmp(&self, other: &Self) -> Ordering {
        let order = self.entry.0.total_cmp(&other.entry.0).then_with(|| self.entry.1.cmp(&other.entry.1));
        if self.reverse { order.reverse() } else { order }
    }
}

impl PartialOrd for Position {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A set that has more to read.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Source {
    /// The last entry that was read from it.
    after: Option<Position>,
    index: String,
    next_page: usize,
}

/// Many sorted sets in one order. It keeps what it has read ahead, so a whole walk reads each entry once, however many
/// sets there are.
#[derive(Debug, Clone)]
pub(super) struct Merge {
    reverse: bool,
    read_ahead: BTreeSet<Position>,
    sources: BTreeSet<Source>,
}

impl Merge {
    pub fn new(indexes: Vec<String>, reverse: bool, after: Option<&Entry>) -> Self {
        let after = after.map(|entry| Position { entry: entry.clone(), reverse });
        let next_page = (BATCH_TASKS / indexes.len().max(1)).max(SMALLEST_PAGE);
        let sources = indexes.into_iter().map(|index| Source { after: after.clone(), index, next_page }).collect();
        Self { reverse, read_ahead: BTreeSet::new(), sources }
    }

    /// Up to a batch of the entries that follow `after`, which must not go back from one call to the next.
    pub async fn next_after(&mut self, queue: &Queue, after: Option<&Entry>) -> Result<Vec<Entry>> {
        let after = after.map(|entry| Position { entry: entry.clone(), reverse: self.reverse });
        while self.read_ahead.first().is_some_and(|first| Some(first) <= after.as_ref()) {
            self.read_ahead.pop_first();
        }
        loop {
            // A set that has been read past the batch's last entry can have nothing more that belongs in the batch.
            let last = self.read_ahead.iter().nth(BATCH_TASKS - 1);
            let (mut behind, mut size) = (Vec::new(), 0);
            while size < SETS_IN_A_CALL * SMALLEST_PAGE
                && self.sources.first().is_some_and(|source| last.is_none() || source.after.as_ref() < last)
                && let Some(source) = self.sources.pop_first()
            {
                size += source.next_page;
                behind.push(source);
            }
            if behind.is_empty() {
                return Ok(self.read_ahead.iter().take(BATCH_TASKS).map(|position| position.entry.clone()).collect());
            }
            self.read_on(queue, behind).await?;
        }
    }

    async fn read_on(&mut self, queue: &Queue, sources: Vec<Source>) -> Result<()> {
        let requests = sources.iter().map(|Source { after, index, next_page }| PageRequest {
            index: Some(index),
            after: after.as_ref().map(|position| &position.entry),
            most: *next_page,
        });
        let (requests, reverse) = (requests.collect::<Vec<_>>(), self.reverse);
        let pages = queue.pages(&requests, reverse, &[]).await?;
        for (source, Entries { entries, has_ended }) in sources.into_iter().zip(pages) {
            if !has_ended {
                let after = entries.last().map(|entry| Position { entry: entry.clone(), reverse });
                self.sources.insert(Source { after, next_page: (source.next_page * 2).min(BATCH_TASKS), ..source });
            }
            self.read_ahead.extend(entries.into_iter().map(|entry| Position { entry, reverse }));
        }
        Ok(())
    }
}
