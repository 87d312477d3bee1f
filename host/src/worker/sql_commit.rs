//! Ending an attempt's transaction, so that a task's SQL commits once, and together with its effects in Redis.
//!
//! 1. Redis checks the lease and the effects, and marks the task as committing. From here on nothing can cancel it.
//! 2. The transaction writes a receipt with the result and the effects, and commits.
//! 3. The task is settled as any other is.
//!
//! If the daemon dies or loses the database between 1 and 3, the task goes back to wait, still marked. Whoever claims it
//! next starts no guest, but settles it from the receipt, or else makes sure that no receipt can be written any more.
//! A failover can make Redis forget the mark. The task then runs again, and finds the receipt before it ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lease::Lease;
use super::policy;
use crate::database::receipts::{Found, Receipt};
use crate::database::{Error, Kind, Transaction, Transactions};
use crate::queue::ending::{Commit, Sql};
use crate::queue::settle::{Refusal, Rejection};
use crate::sandbox::{REASON_BYTES, outcome};
use crate::task::Key;
use crate::task::attempt::{End, Interruption, Outcome};
use crate::task::effects::Effects;
use crate::task::text::printable;

/// How long a transaction keeps its locks while Redis does not answer. Then it is rolled back, and the task runs again.
const WAIT_FOR_REDIS: Duration = Duration::from_secs(5);
/// How long it waits for other commits that have reserved a state key, and how often it asks. Each takes milliseconds.
const WAIT_FOR_KEY: Duration = Duration::from_secs(1);
const ASK_EVERY: Duration = Duration::from_millis(2);

/// How an attempt has ended, its SQL included.
pub(super) struct Conclusion {
    pub end: End,
    pub commit: Option<Arc<Commit>>,
    pub sql: Option<Sql>,
}

/// A task that is running here, and what names its receipt.
pub(super) struct Running<'a> {
    pub lease: &'a Arc<Lease>,
    pub index: usize,
    pub key: Key,
    pub generation: u32,
}

impl Running<'_> {
    /// For an attempt whose guest has ended.
    pub async fn conclude(&self, end: End, effects: Effects, transactions: Transactions) -> Conclusion {
        let commit = self.commit_of(effects, self.generation);
        if transactions.is_empty() {
            return Conclusion { end, commit, sql: None };
        }
        // On the heap, or every attempt without SQL would carry its size.
        Box::pin(self.end_transactions(end, commit, transactions)).await
    }

    async fn end_transactions(
        &self,
        mut end: End,
        commit: Option<Arc<Commit>>,
        mut transactions: Transactions,
    ) -> Conclusion {
        if let Some(error) =
            transactions.cut_short_by.take().filter(|_| end == End::Interrupted(Interruption::Database))
        {
            end = self.after(&error);
        }
        let mut writable = transactions.take_writable();
        end = self.excused(end, transactions.roll_back().await);
        drop(transactions);
        let Some(transaction) = &mut writable else { return Conclusion { end, commit, sql: None } };

        let mut sql = None;
        if let End::Returned(Outcome::Done(result)) = &end
            && transaction.has_begun()
        {
            let generation = self.generation;
            match self.commit(transaction, result.as_deref(), &commit).await {
                Ok(()) => return Conclusion { end, commit, sql: Some(Sql::Committed { generation }) },
                Err(end @ End::InDoubt(_)) => return Conclusion::without_effects(end, None),
                Err(instead) => (end, sql) = (instead, Some(Sql::NotCommitted { generation })),
            }
        }
        end = self.excused(end, transaction.roll_back().await);
        if let Err(error) = transaction.check_server().await {
            end = self.after(&error);
        }
        match end {
            // These will run again, and can look for a receipt then.
            End::NoInstance | End::CutShort(_) => Conclusion::without_effects(end, sql),
            End::Interrupted(why) if why != Interruption::Cancelled => Conclusion::without_effects(end, sql),
            end => self.unless_committed_before(transaction, Conclusion { end, commit, sql }).await,
        }
    }

    /// For an attempt that has not committed. An earlier one may have, if a failover has made Redis forget that.
    async fn unless_committed_before(&self, transaction: &mut Transaction, own: Conclusion) -> Conclusion {
        match (transaction.look_up(self.receipt(None), false).await, &own.end) {
            (Ok(Found::Committed { generation, outcome }), _) => self.settled_from(generation, &outcome),
            // The commit has met a fence.
            (Ok(Found::Nothing { generation }), _) if own.sql.is_some() && generation > self.generation => {
                fenced(generation)
            }
            (Ok(Found::Nothing { .. }), _) => own,
            (Err(error), End::Returned(Outcome::Done(_))) => Conclusion::without_effects(self.after(&error), own.sql),
            // A failure stands, or a task that fails in a way that costs its connection could run for ever.
            (Err(error), _) => {
                let (executor, task, cause) = (&*self.lease.plugin.executor, self.id(), error.to_string());
                tracing::warn!(executor, task, "cannot look for an earlier attempt's receipt: {}", printable(&cause));
                own
            }
        }
    }

    /// For a task that was claimed while it was marked as committing.
    pub async fn resolve(&self, transaction: &mut Transaction) -> Conclusion {
        match transaction.look_up(self.receipt(None), true).await {
            Ok(Found::Committed { generation, outcome }) => self.settled_from(generation, &outcome),
            Ok(Found::Nothing { generation }) => fenced(generation),
            Err(error) => Conclusion::without_effects(self.in_doubt(&error), None),
        }
    }

    /// Or returns how the attempt ends instead.
    async fn commit(
        &self,
        transaction: &mut Transaction,
        result: Option<&str>,
        commit: &Option<Arc<Commit>>,
    ) -> Result<(), End> {
        transaction.check_can_commit().map_err(|reason| End::Trapped(self.masked(&reason)))?;
        self.mark(commit).await?;
        let no_effects = Effects::default();
        let outcome = outcome::write(result, commit.as_ref().map_or(&no_effects, |commit| &commit.effects));
        transaction.commit(self.receipt(Some(&outcome))).await.map_err(|error| match error.kind {
            Kind::Unavailable => self.in_doubt(&error),
            _ => self.after(&error),
        })
    }

    /// Has Redis mark the task as committing, or returns how the attempt ends instead.
    async fn mark(&self, commit: &Option<Arc<Commit>>) -> Result<(), End> {
        let (Lease { worker, plugin, .. }, began) = (&**self.lease, Instant::now());
        // An at-most-once task cannot run again, so it waits for as long as the database lets it.
        let patience = if plugin.retries.at_most_once { Duration::MAX } else { WAIT_FOR_REDIS };
        loop {
            let answered = worker.committer.ask(self.lease, self.index, commit.clone());
            let Ok(Ok(rejection)) = tokio::time::timeout(patience, answered).await else {
                return Err(End::CutShort("Redis did not answer in time for the commit".into()));
            };
            match rejection {
                None => return Ok(()),
                Some(Rejection { kind: Refusal::Reserved, .. }) if began.elapsed() < WAIT_FOR_KEY => {
                    tokio::time::sleep(ASK_EVERY).await;
                }
                Some(rejection) => return Err(policy::rejected(&rejection, &plugin.policy.secrets)),
            }
        }
    }

    fn settled_from(&self, generation: u32, outcome: &[u8]) -> Conclusion {
        let sql = Some(Sql::Committed { generation });
        match outcome::read(outcome, &self.lease.plugin.policy) {
            Ok((result, effects)) => Conclusion {
                end: End::Returned(Outcome::Done(result)),
                commit: self.commit_of(effects, generation),
                sql,
            },
            Err(refusal) => Conclusion::without_effects(End::Trapped(self.masked(&refusal.0)), sql),
        }
    }

    fn commit_of(&self, mut effects: Effects, generation: u32) -> Option<Arc<Commit>> {
        let plugin = &self.lease.plugin;
        (!effects.is_empty()).then(|| {
            effects.derive_keys(self.key, generation);
            let allow_schedule = plugin.policy.allow_schedule.clone();
            Arc::new(Commit { effects, allow_schedule, stream_max_len: plugin.stream_max_len })
        })
    }

    fn id(&self) -> &str {
        &self.lease.tasks[self.index].label.id
    }

    fn receipt<'a>(&'a self, outcome: Option<&'a str>) -> Receipt<'a> {
        Receipt {
            key: self.key,
            generation: self.generation,
            queue: &self.lease.worker.name,
            task_id: self.id(),
            outcome,
        }
    }

    /// A timeout is not the task's fault if the server was not answering at all.
    fn excused(&self, end: End, rolled_back: Result<(), Error>) -> End {
        match (end, rolled_back) {
            (End::TimedOut(_), Err(error)) => End::CutShort(self.masked(&error.to_string())),
            (end, _) => end,
        }
    }

    fn after(&self, error: &Error) -> End {
        match error.is_tasks_own() {
            true => End::Trapped(self.masked(&format!("the commit failed: {error}"))),
            false => End::CutShort(self.masked(&error.to_string())),
        }
    }

    fn in_doubt(&self, error: &Error) -> End {
        End::InDoubt(self.masked(&format!("its commit is in doubt until its receipt can be read: {error}")))
    }

    /// A server's message may quote a secret that the guest has bound.
    fn masked(&self, reason: &str) -> String {
        self.lease.plugin.policy.secrets.redact(reason.as_bytes(), REASON_BYTES)
    }
}

/// The next attempt belongs to this generation.
fn fenced(generation: u32) -> Conclusion {
    let end = End::CutShort("an outage kept its transaction from committing".into());
    Conclusion::without_effects(end, Some(Sql::NotCommitted { generation }))
}

impl Conclusion {
    fn without_effects(end: End, sql: Option<Sql>) -> Self {
        Self { end, commit: None, sql }
    }
}
