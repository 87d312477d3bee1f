//! The loop that looks after the plugins' databases: it sweeps a queue's receipts, and closes idle connections.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::database::Database;
use crate::database::receipts::{Candidate, Fate, Sweep};
use crate::queue::{self, Queue};
use crate::registry::Plugins;
use crate::task::text::printable;

const SWEEP_EVERY: Duration = Duration::from_secs(60);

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
        let mut skipped = 0;
        while let candidates = sweep.candidates(is_old, skipped).await?
            && !candidates.is_empty()
        {
            let tasks: Vec<_> = candidates.iter().map(|row| (&*row.task_id, &*row.key)).collect();
            let mut needs = queue.need_receipts(&tasks).await?.into_iter();
            let (needed, settled): (Vec<Candidate>, _) =
                candidates.into_iter().partition(|_| needs.next() == Some(true));
            let mut changed = sweep.apply(if is_old { Fate::Deleted } else { Fate::Settled }, &settled).await?;
            if is_old {
                changed += sweep.apply(Fate::Pending, &needed).await?;
            }
            // What has not changed would come again.
            skipped += (needed.len() + settled.len()).saturating_sub(changed);
        }
    }
    Ok(())
}
