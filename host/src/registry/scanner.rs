//! One look at the plugin directory: which executors there are, which have settled, and which have gone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Plugins;
use super::executor::{Executor, SETTLE, Sources};
use crate::task::check_name;

/// A file that is still being written is not worth compiling.
const QUIET: Duration = Duration::from_millis(15);

pub struct Scanner {
    sources: Sources,
    executors: BTreeMap<Arc<str>, Executor>,
    removals: BTreeMap<Arc<str>, u64>,
    /// The executors that had files at the start, and have not served since.
    never_served: BTreeSet<Arc<str>>,
    /// Files that are there at the start need not settle.
    scanned_before: bool,
    first_scan_done: bool,
    unreadable: bool,
}

impl Scanner {
    pub fn new(sources: Sources) -> Self {
        let saved = sources.last_good.pairs().into_iter().map(|(name, pair)| (Arc::<str>::from(name), pair));
        Self {
            executors: saved.map(|(name, pair)| (name.clone(), Executor::new(name, Some(pair)))).collect(),
            sources,
            removals: BTreeMap::new(),
            never_served: BTreeSet::new(),
            scanned_before: false,
            first_scan_done: false,
            unreadable: false,
        }
    }

    /// Returns the plugins if they have changed, and how soon to look again if files are settling.
    pub fn scan(&mut self, with_manifests: &BTreeSet<String>) -> (Option<Plugins>, Option<Duration>) {
        let Some(present) = self.names() else { return (None, Some(SETTLE)) };
        let known = self.executors.len();
        for name in &present {
            self.executors.entry(name.clone()).or_insert_with(|| Executor::new(name.clone(), None));
        }
        let (mut changed, mut again) = (self.executors.len() > known, None::<Duration>);
        if !self.scanned_before {
            // A file whose name no task can have is at most a component that others share.
            self.never_served = present.iter().filter(|name| check_name("executor", name).is_ok()).cloned().collect();
            changed = true;
        }
        self.executors.retain(|name, executor| {
            let files_changed = executor.look(&self.sources.dir, with_manifests.contains(&**name), self.scanned_before);
            if files_changed && executor.entry.serving.is_none() {
                // It is loading again, as when a component follows its manifest.
                changed |= executor.entry.error.take().is_some();
            }
            let is_gone = !present.contains(name);
            if is_gone {
                executor.changed_at.get_or_insert_with(Instant::now);
            }
            let Some(quiet) = executor.changed_at.map(|at| at.elapsed()) else { return true };
            if let Some(wait) = [QUIET, SETTLE].into_iter().find_map(|mark| mark.checked_sub(quiet)) {
                again = Some(again.map_or(wait, |other| other.min(wait)));
            }
            if is_gone && quiet >= SETTLE {
                tracing::info!(executor = &**name, "plugin removed");
                self.sources.last_good.forget(name);
                *self.removals.entry(name.clone()).or_default() += 1;
                changed = true;
                return false;
            }
            changed |= quiet >= QUIET && executor.load(&mut self.sources, quiet >= SETTLE);
            true
        });
        self.scanned_before = true;

        let Sources { components, last_good, .. } = &mut self.sources;
        components.keep_only(&self.executors.values().flat_map(|executor| executor.components(last_good)).collect());
        let all_settled = self.executors.values().all(|executor| executor.changed_at.is_none());
        if !self.first_scan_done && all_settled {
            (self.first_scan_done, changed) = (true, true);
        }
        if changed && all_settled {
            last_good.tidy();
        }
        self.never_served.retain(|name| self.executors.get(name).is_some_and(|it| it.entry.serving.is_none()));
        (changed.then(|| self.plugins()), again)
    }

    fn plugins(&self) -> Plugins {
        Plugins {
            entries: self.executors.iter().map(|(name, executor)| (name.clone(), executor.entry.clone())).collect(),
            first_scan_done: self.first_scan_done,
            never_served: self.never_served.clone(),
            removals: self.removals.clone(),
        }
    }

    /// A directory that cannot be read is most likely being replaced, so what is loaded stays.
    fn names(&mut self) -> Option<BTreeSet<Arc<str>>> {
        let names = executors_in(&self.sources.dir);
        if let (Err(error), false) = (&names, self.unreadable) {
            tracing::warn!("cannot read {} ({error}); the loaded plugins keep serving", self.sources.dir.display());
        }
        self.unreadable = names.is_err();
        names.ok()
    }
}

/// Hidden files are editors' and copies in progress.
pub fn executors_in(dir: &Path) -> std::io::Result<BTreeSet<Arc<str>>> {
    let name = |file: std::fs::DirEntry| {
        let file = file.file_name().into_string().ok().filter(|file| !file.starts_with('.') && file != "ondue.toml")?;
        Some(file.strip_suffix(".wasm").or(file.strip_suffix(".toml"))?.into())
    };
    dir.read_dir()?.filter_map(|file| file.map(name).transpose()).collect()
}
