//! The loop that looks after the plugins' databases: it sweeps a queue's receipts, and closes idle connections.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::database::Database;
use crate::database::receipts::{Candidate, Fate, SWEPT_AT_ONCE, Sweep};
use crate::queue::{self, Queue};
use crate::registry::Plugins;
use crate::task::text::printable;

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A sweep ends once it has met this many receipts of tasks that are still pending.
const MOST_STAYING: usize = 16 * SWEPT_AT_ONCE;

pub(super) async fn run(queue: Queue, mut plugins: watch::Receiver<Arc<Plugins>>) -> queue::Result<()> {
    _ = plugins.wait_for(|plugins| plugins.first_scan_done).await;
    loop {
        let plugins = plugins.borrow().clone();
        let serving = plugins.entries.values().filter_map(|entry| entry.serving.as_ref());
        let databases: Vec<Arc<Database>> = serving.flat_map(|plugin| plugin.policy.databases.clone()).collect();
        drop(plugins);
        databases.iter().for_each(|database| database.close_idle());

        let mut swept = Vec::new();
        for database in databases.into_iter().filter(|database| !database.read_only) {
            if !swept.contains(&database.address) {
                swept.push(database.address.clone());
                if let Err(error) = sweep(&queue, &database).await {
                    let (database, cause) = (&database.name, error.to_string());
                    tracing::warn!(queue = queue.name(), database, "cannot sweep receipts: {}", printable(&cause));
                }
            }
        }
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}

/// Redis is asked about a receipt twice, a day apart. So its task has been settled for longer than any failover undoes.
async fn sweep(queue: &Queue, database: &Database) -> anyhow::Result<()> {
    let mut sweep = Sweep::start(database, queue.name()).await?;
    for is_old in [true, false] {
        // Rows that stay as they are come again in each page, in no fixed place, so each page is longer by as many.
        let mut staying = HashSet::new();
        while staying.len() < MOST_STAYING {
            let page = sweep.candidates(is_old, SWEPT_AT_ONCE + staying.len()).await?;
            let new = page.into_iter().filter(|row| !staying.contains(&row.key));
            let new: Vec<Candidate> = new.take(SWEPT_AT_ONCE).collect();
            let is_last = new.len() < SWEPT_AT_ONCE;
            let tasks: Vec<_> = new.iter().map(|row| (&*row.task_id, &*row.key)).collect();
            let mut needs = queue.need_receipts(&tasks).await?.into_iter();
            let (needed, settled): (Vec<Candidate>, _) = new.into_iter().partition(|_| needs.next() == Some(true));
            let changed = sweep.apply(if is_old { Fate::Deleted } else { Fate::Settled }, &settled).await?;
            if is_old {
                sweep.apply(Fate::Pending, &needed).await?;
            }
            staying.extend(needed.into_iter().map(|row| row.key));
            // If none has changed, another daemon is at the same work.
            if is_last || (changed == 0 && !settled.is_empty()) {
                break;
            }
        }
    }
    Ok(())
}
