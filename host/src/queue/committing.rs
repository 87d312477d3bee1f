//! Tasks whose SQL is committing: marking them, and telling which receipts are still needed.

use std::collections::BTreeMap;

use serde::Serialize;

use super::add::Prepared;
use super::claim::Owner;
use super::commit::CommitRequest;
use super::ending::Commit;
use super::record::{Spec, Status};
use super::script::script;
use super::settle::{Refusal, Rejection};
use super::{Queue, Result};

/// An attempt that is done, and whose transaction is open.
pub struct Committing<'a> {
    pub executor: &'a str,
    pub owner: Owner<'a>,
    pub commit: Option<&'a Commit>,
}

#[derive(Serialize)]
struct Request<'a> {
    ids: Vec<&'a str>,
    tokens: Vec<&'a str>,
    with_effects: BTreeMap<usize, WithEffects<'a>>,
}

#[derive(Serialize)]
struct WithEffects<'a> {
    executor: &'a str,
    effects: CommitRequest<'a>,
}

#[doc(hidden)]
impl Queue {
    /// Answers for each task: `None` if it is marked, and its transaction may commit.
    pub async fn mark_commits(&self, tasks: &[Committing<'_>]) -> Result<Vec<Option<Rejection>>> {
        let commits = || (1..).zip(tasks).filter_map(|(index, task)| Some((index, task.executor, task.commit?)));
        let prepared: Vec<Vec<Prepared>> = commits().map(|(_, _, commit)| commit.prepare()).collect();
        // If a failover lost the mark, a cancel could be accepted for a task whose SQL has committed.
        let mut call = script!(Drain, "mark_commits").durable();
        let with_effects = commits().zip(&prepared).map(|((index, executor, commit), prepared)| {
            call.executor(executor);
            (index, WithEffects { executor, effects: commit.request(prepared, &mut call) })
        });
        let (ids, tokens) = tasks.iter().map(|task| task.owner).unzip();
        let request = Request { ids, tokens, with_effects: with_effects.collect() };
        let rejections: Vec<(usize, Refusal, String)> = call.send(self, &request).await?;

        let mut answers: Vec<Option<Rejection>> = tasks.iter().map(|_| None).collect();
        for (index, kind, detail) in rejections {
            let (id, token) = tasks[index - 1].owner;
            answers[index - 1] = Some(Rejection { token: token.into(), id: id.into(), kind, detail });
        }
        Ok(answers)
    }

    /// For each id and idempotency key, whether that task may yet run or be settled from its receipt.
    pub async fn need_receipts(&self, tasks: &[(&str, &str)]) -> Result<Vec<bool>> {
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<&str> = tasks.iter().map(|(id, _)| *id).collect();
        let mut read = redis::pipe();
        read.cmd("HMGET").arg(self.keys.of("tasks")).arg(&ids).cmd("HMGET").arg(self.keys.of("status")).arg(&ids);
        type Column = Vec<Option<Vec<u8>>>;
        let (specs, statuses): (Column, Column) = self.query(&read).await?;
        let needs = tasks.iter().zip(specs).zip(statuses).map(|(((_, key), spec), status)| {
            let is_same =
                spec.as_deref().and_then(Spec::read).is_some_and(|spec| spec.idempotency_key.to_string() == *key);
            let status = Status::read(&status.unwrap_or_default()).unwrap_or_default();
            is_same && (!status.state.is_finished() || status.committing)
        });
        Ok(needs.collect())
    }
}
