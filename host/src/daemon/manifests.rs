//! The loop that keeps a queue's record of which executors have a manifest, and passes it on to the registry. With it,
//! not even a daemon that has never seen a manifest runs its executor on the defaults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::queue::{self, BATCH_TASKS, Queue, persist};
use crate::registry::{KnownManifests, Plugins};

const READ_EVERY: Duration = Duration::from_secs(2);

pub(super) async fn run(
    queue: Queue,
    mut plugins: watch::Receiver<Arc<Plugins>>,
    known: Arc<KnownManifests>,
) -> queue::Result<()> {
    let mut removals_noted = BTreeMap::new();
    loop {
        let now = plugins.borrow_and_update().clone();
        let mut recorded = persist("read which executors have manifests", || queue.executors_with_manifests()).await?;
        let has_manifest = |name: &str| now.serving(name).is_some_and(|plugin| plugin.has_manifest);

        // Another daemon that still has the plugin records it again, so the last to remove it has the last word.
        let is_new = |(name, times): &(&Arc<str>, &u64)| removals_noted.get(*name) != Some(*times);
        let removed = now.removals.iter().filter(is_new).map(|(name, _)| &**name);
        let removed: Vec<&str> = removed.filter(|name| !has_manifest(name) && recorded.remove(*name)).collect();
        let names = now.entries.keys().map(|name| &**name);
        let present: Vec<&str> = names.filter(|name| has_manifest(name) && recorded.insert(name.to_string())).collect();
        let additions = present.chunks(BATCH_TASKS).map(|present| (present, &[][..]));
        for (present, removed) in additions.chain(removed.chunks(BATCH_TASKS).map(|removed| (&[][..], removed))) {
            persist("record which executors have manifests", || queue.note_manifests(present, removed)).await?;
        }
        removals_noted = now.removals.clone();
        known.set(queue.name(), recorded);

        // The plugins must not be kept loaded while it waits.
        drop(now);
        tokio::select! {
            () = tokio::time::sleep(READ_EVERY) => {}
            Ok(()) = plugins.changed() => {}
        }
    }
}
