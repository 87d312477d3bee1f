//! A relay's copy of the keys of the rows that Redis has applied, with which it applies each row once.

use std::collections::{HashMap, HashSet, VecDeque};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::Lease;
use super::rows::{self, Members, Outcome, Row};
use crate::queue::script::script;
use crate::queue::{Error, Queue, Result, add};
use crate::task::Key;

/// The keys in one field of `outbox-rows`. They fit an allocation of 1 KiB, which is rewritten as it fills.
const CHUNK_ROWS: u64 = 60;
/// At least 250,000 rows in under 5 MB. Only one page of rows can be applied and not deleted, so the rest is for rows
/// that come back when the database fails over to a replica that was behind.
const CHUNKS_KEPT: u64 = 4200;
const CHUNKS_IN_A_READ: usize = 256;

pub struct Ledger {
    queue: Queue,
    token: Key,
    /// How many rows Redis has ever applied.
    applied: u64,
    known: HashSet<Key>,
    /// The same keys, oldest first.
    order: VecDeque<Key>,
}

/// Why rows were not applied.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// Another relay has had the lease, or Redis has gone back in time. The ledger is of no more use.
    #[error("the relay has lost its lease")]
    Stale,
    #[error("the intake is paused")]
    Paused,
    #[error(transparent)]
    Redis(#[from] Error),
}

#[derive(Serialize)]
struct Request<'a> {
    token: String,
    applied: u64,
    offset: String,
    row_keys: usize,
    chunk_rows: u64,
    chunks_kept: u64,
    adds: add::Request<'a>,
    others: Vec<rows::Other<'a>>,
    searched: bool,
}

#[derive(Deserialize)]
#[serde(tag = "0", content = "1", rename_all = "lowercase")]
enum Answer {
    Applied(Vec<Outcome>),
    /// The ids that may be those of members.
    Search(Vec<String>),
    Stale([(); 0]),
    Paused([(); 0]),
}

impl Ledger {
    pub async fn load(queue: &Queue, lease: &Lease) -> Result<Self> {
        let Lease { token, applied, .. } = *lease;
        let mut ledger = Self { queue: queue.clone(), token, applied, known: HashSet::new(), order: VecDeque::new() };
        let end = applied.div_ceil(CHUNK_ROWS);
        let numbers: Vec<u64> = (end.saturating_sub(CHUNKS_KEPT)..end).collect();
        for numbers in numbers.chunks(CHUNKS_IN_A_READ) {
            let (chunks,): (Vec<Option<Vec<u8>>>,) =
                queue.query(redis::pipe().cmd("HMGET").arg(queue.keys.of("outbox-rows")).arg(numbers)).await?;
            chunks.iter().flatten().flat_map(|chunk| chunk.as_chunks().0).for_each(|key| ledger.note(Key(*key)));
        }
        Ok(ledger)
    }

    fn note(&mut self, key: Key) {
        if self.order.len() as u64 == CHUNKS_KEPT * CHUNK_ROWS
            && let Some(oldest) = self.order.pop_front()
        {
            self.known.remove(&oldest);
        }
        self.known.insert(key);
        self.order.push_back(key);
    }

    /// Applies those of the rows that Redis does not have yet, and tells what came of each. It gives `release` the keys
    /// of the rows that may be deleted, as soon as Redis holds them as durably as the queue's setting asks.
    ///
    /// `offset_us` is kept for the next holder's [`Lease`].
    pub async fn apply(
        &mut self,
        mut rows: Vec<Row>,
        offset_us: i64,
        mut tell: impl FnMut(&Row, Outcome),
        mut release: impl FnMut(Vec<Key>),
    ) -> Result<(), Refusal> {
        let (mut seen, mut unreleased) = (HashSet::with_capacity(rows.len()), Vec::new());
        rows.retain(|row| {
            if self.known.contains(&row.key) {
                unreleased.push(row.key);
            } else if seen.insert(row.key) {
                return true;
            }
            tell(row, Outcome::Repeated);
            false
        });
        let rows = rows::changes_beside_their_tasks(rows);
        let mut rest = rows.as_slice();
        while let Some(batch) = rest.split_off(..rows::batch_length(rest)).filter(|batch| !batch.is_empty()) {
            let outcomes = self.apply_batch(batch, offset_us).await?;
            self.applied += batch.len() as u64;
            for (row, outcome) in batch.iter().zip(outcomes) {
                self.note(row.key);
                tell(row, outcome);
                unreleased.push(row.key);
            }
            if self.queue.durable_link.is_none() {
                release(std::mem::take(&mut unreleased));
            }
        }
        if !unreleased.is_empty() {
            // An empty batch checks that this Redis has all of the rows, and its confirmation covers them all.
            self.apply_batch(&[], offset_us).await?;
            release(unreleased);
        }
        Ok(())
    }

    async fn apply_batch(&self, batch: &[Row], offset_us: i64) -> Result<Vec<Outcome>, Refusal> {
        let mut members = None;
        loop {
            match self.send(batch, offset_us, members.as_ref()).await? {
                Answer::Applied(outcomes) => return Ok(outcomes),
                Answer::Stale(_) => return Err(Refusal::Stale),
                Answer::Paused(_) => return Err(Refusal::Paused),
                Answer::Search(ids) => {
                    // Searches that are made at the same time share one pass over the set.
                    let found = try_join_all(ids.iter().map(|id| self.queue.members_to_change(id))).await?;
                    members = Some(ids.into_iter().zip(found).collect::<HashMap<_, _>>());
                }
            }
        }
    }

    async fn send(&self, batch: &[Row], offset_us: i64, members: Option<&Members>) -> Result<Answer> {
        let row_keys: Vec<u8> = batch.iter().flat_map(|row| row.key.0).collect();
        let adds: Vec<_> = batch.iter().filter_map(Row::new_task).collect();
        let mut call = match batch {
            [] => script!(Drain, "relay_rows").durable(),
            _ if batch.iter().all(Row::is_change) => script!(Drain, "relay_rows"),
            _ => script!(Grow, "relay_rows"),
        }
        .with_receipt_in(self.token, Key::random());
        let request = Request {
            token: self.token.to_string(),
            applied: self.applied,
            offset: offset_us.to_string(),
            row_keys: call.bytes(&row_keys),
            chunk_rows: CHUNK_ROWS,
            chunks_kept: CHUNKS_KEPT,
            adds: add::Request::new(&adds, &mut call),
            others: rows::others(batch, members, &mut call),
            searched: members.is_some(),
        };
        call.send(&self.queue, &request).await
    }
}
