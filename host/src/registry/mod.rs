//! The only user of notify: the plugins in a directory, kept loaded as its files change.

mod components;
mod databases;
mod executor;
mod last_good;
mod manifest;
mod plugin;
mod scanner;
mod secrets;
mod stamp;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;

pub use executor::lacks_manifest;
pub use plugin::{Plugin, Retries};
pub use scanner::executors_in;

use crate::sandbox::Sandbox;
use crate::task::report::PluginReport;

/// The directory at one moment, by executor.
#[derive(Default, Clone)]
pub struct Plugins {
    pub entries: BTreeMap<Arc<str>, Entry>,
    /// Every file that was there at the start has loaded or failed.
    pub first_scan_done: bool,
    /// The executors whose files were there at the start, and that have had no version to serve since.
    pub never_served: BTreeSet<Arc<str>>,
    /// How many times each executor's files have all been removed.
    pub removals: BTreeMap<Arc<str>, u64>,
}

/// It neither serves nor has an error while files are loading with no earlier version to serve.
#[derive(Default, Clone)]
pub struct Entry {
    /// The last version that loaded.
    pub serving: Option<Arc<Plugin>>,
    /// Why the files that are there now did not.
    pub error: Option<String>,
    /// How many times the files have loaded and failed.
    pub loads: u64,
    pub failed_loads: u64,
}

impl Plugins {
    pub fn serving(&self, executor: &str) -> Option<&Arc<Plugin>> {
        self.entries.get(executor)?.serving.as_ref()
    }

    pub fn report(&self) -> Vec<PluginReport> {
        let report = |(executor, entry): (&Arc<str>, &Entry)| PluginReport {
            executor: executor.to_string(),
            error: entry.error.clone(),
            ..entry.serving.as_deref().map(Plugin::report).unwrap_or_default()
        };
        self.entries.iter().map(report).collect()
    }
}

/// The executors that have had a manifest on any daemon, by queue.
pub struct KnownManifests {
    by_queue: Mutex<BTreeMap<String, BTreeSet<String>>>,
    hint: mpsc::SyncSender<()>,
}

impl KnownManifests {
    pub fn set(&self, queue: &str, executors: BTreeSet<String>) {
        let mut by_queue = self.by_queue.lock().unwrap();
        if by_queue.get(queue) != Some(&executors) {
            by_queue.insert(queue.to_owned(), executors);
            _ = self.hint.try_send(());
        }
    }

    fn all(&self) -> BTreeSet<String> {
        self.by_queue.lock().unwrap().values().flatten().cloned().collect()
    }
}

/// Starts a thread that keeps the plugins current for as long as anyone holds them.
pub fn watch(
    dir: PathBuf,
    cache_dir: Option<&Path>,
    scan_interval: Duration,
    sandbox: Arc<Sandbox>,
    known_manifests: BTreeMap<String, BTreeSet<String>>,
) -> anyhow::Result<(watch::Receiver<Arc<Plugins>>, Arc<KnownManifests>)> {
    dir.read_dir().with_context(|| {
        format!("cannot read the plugin directory {} (create it, or name another with --plugins)", dir.display())
    })?;
    let (publish, plugins) = watch::channel(Arc::default());
    let (hint, hints) = mpsc::sync_channel(1);
    let known = Arc::new(KnownManifests { by_queue: known_manifests.into(), hint: hint.clone() });
    let result = (plugins, known.clone());
    let mut scanner = scanner::Scanner::new(executor::Sources {
        components: components::Components::new(sandbox, hint.clone()),
        last_good: last_good::LastGood::open(cache_dir, &dir),
        dir: dir.clone(),
    });
    let mut events = Events { dir, hint, watching: None };
    std::thread::Builder::new().name("registry".into()).spawn(move || {
        let mut collections_left = 0;
        while !publish.is_closed() {
            events.follow();
            let (changed, settling) = scanner.scan(&known.all());
            if let Some(plugins) = changed {
                publish.send_replace(Arc::new(plugins));
                collections_left = 3;
            }
            // Compiling leaves a hundred MB free as its threads end, which an idle allocator never gives back.
            if collections_left > 0 {
                collections_left -= 1;
                mimalloc::collect(true);
            }
            if hints.recv_timeout(settling.unwrap_or(scan_interval).min(scan_interval)).is_ok() {
                // A copy in progress sends an event for every write.
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    })?;
    Ok(result)
}

/// An event is only a hint to scan: network file systems send none, and a Kubernetes volume names no file.
struct Events {
    dir: PathBuf,
    hint: mpsc::SyncSender<()>,
    /// With the directory's inode, since replacing the directory ends its watch.
    watching: Option<(u64, Option<notify::RecommendedWatcher>)>,
}

impl Events {
    fn follow(&mut self) {
        use notify::Watcher;
        use std::os::unix::fs::MetadataExt;

        let Ok(inode) = self.dir.metadata().map(|metadata| metadata.ino()) else {
            self.watching = None;
            return;
        };
        if self.watching.as_ref().is_some_and(|(watched, _)| *watched == inode) {
            return;
        }
        let hint = self.hint.clone();
        // The default mask includes opening a file, so loading would wake the loader.
        let config = notify::Config::default().with_event_kinds(notify::EventKindMask::CORE);
        let watcher = notify::RecommendedWatcher::new(move |_| _ = hint.try_send(()), config)
            .and_then(|mut watcher| watcher.watch(&self.dir, notify::RecursiveMode::NonRecursive).map(|()| watcher))
            .inspect_err(|error| {
                tracing::warn!("cannot watch {} ({error}); it is still scanned on a timer", self.dir.display())
            });
        self.watching = Some((inode, watcher.ok()));
    }
}
