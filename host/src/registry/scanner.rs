//! One look at the plugin directory: what has changed, what has settled, and what may now be swapped in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::components::Components;
use super::manifest::Manifest;
use super::stamp::Stamp;
use super::{Entry, Plugin, Plugins};
use crate::sandbox::Sandbox;
use crate::task::check_name;
use crate::task::text::printable;

/// Files must stay unchanged this long before they serve, so that a pair that is copied one after the other loads
/// as a pair. Compiling does not wait for it.
const SETTLE: Duration = Duration::from_millis(120);
/// A file that is still being written is not worth compiling.
const QUIET: Duration = Duration::from_millis(15);

pub struct Scanner {
    dir: PathBuf,
    components: Components,
    executors: BTreeMap<Arc<str>, Executor>,
    /// Files that are there at the start need not settle.
    scanned_before: bool,
    first_scan_done: bool,
    unreadable: bool,
}

#[derive(Default)]
struct Executor {
    entry: Entry,
    /// The files of the last pair that loaded.
    serving_manifest: Option<Stamp>,
    serving_component: Option<PathBuf>,
    seen: Option<Files>,
    /// `None` once `seen` has loaded or failed.
    changed_at: Option<Instant>,
}

/// An executor's files as they stand.
struct Files {
    manifest_stamp: Option<Stamp>,
    manifest: Result<Arc<Manifest>, String>,
    component: PathBuf,
    component_stamp: Option<Stamp>,
    secret_stamps: Vec<Option<Stamp>>,
}

impl Files {
    fn look(dir: &Path, executor: &str, before: Option<&Self>) -> Self {
        let path = dir.join(format!("{executor}.toml"));
        let manifest_stamp = Stamp::of(&path);
        let manifest = match before {
            Some(before) if before.manifest_stamp == manifest_stamp && manifest_stamp.is_some() => {
                before.manifest.clone()
            }
            // A dangling link is a manifest that cannot be read, not an absent one.
            _ if path.symlink_metadata().is_err() => Ok(Arc::default()),
            _ => Manifest::read(&path).map(Arc::new).map_err(|error| format!("{error:#}")),
        };
        let known = manifest.clone().unwrap_or_default();
        let component = known.component_path(dir, executor);
        let secret_stamps =
            known.secrets.values().flat_map(|source| source.paths(dir)).map(|path| Stamp::of(&path)).collect();
        Self { manifest_stamp, manifest, component_stamp: Stamp::of(&component), component, secret_stamps }
    }

    fn same_as(&self, other: &Self) -> bool {
        (self.manifest_stamp, self.manifest.is_ok(), self.component_stamp, &self.secret_stamps)
            == (other.manifest_stamp, other.manifest.is_ok(), other.component_stamp, &other.secret_stamps)
    }
}

enum Verdict {
    Serve(Box<Plugin>),
    /// The last good version goes on.
    Refuse(String),
    /// The component has been taken away.
    Unload(String),
}

impl Scanner {
    pub fn new(dir: PathBuf, sandbox: Arc<Sandbox>, hint: mpsc::SyncSender<()>) -> Self {
        let components = Components::new(sandbox, hint);
        Self {
            dir,
            components,
            executors: BTreeMap::new(),
            scanned_before: false,
            first_scan_done: false,
            unreadable: false,
        }
    }

    /// Returns the plugins if they have changed, and how soon to look again if files are settling.
    pub fn scan(&mut self) -> (Option<Plugins>, Option<Duration>) {
        let Some(present) = self.names() else { return (None, Some(SETTLE)) };
        let known = self.executors.len();
        for name in &present {
            self.executors.entry(name.clone()).or_default();
        }
        let (mut changed, mut again) = (self.executors.len() > known, None::<Duration>);
        self.executors.retain(|name, executor| {
            if executor.look(&self.dir, name, self.scanned_before) && executor.entry.serving.is_none() {
                // It is loading again, as when a component follows its manifest.
                changed |= executor.entry.error.take().is_some();
            }
            if !present.contains(name) {
                executor.changed_at.get_or_insert_with(Instant::now);
            }
            let Some(quiet) = executor.changed_at.map(|at| at.elapsed()) else { return true };
            if let Some(wait) = [QUIET, SETTLE].into_iter().find_map(|mark| mark.checked_sub(quiet)) {
                again = Some(again.map_or(wait, |other| other.min(wait)));
            }
            if !present.contains(name) && quiet >= SETTLE {
                tracing::info!(executor = &**name, "plugin removed");
                changed = true;
                return false;
            }
            let verdict = if quiet >= QUIET {
                executor.judge(&self.dir, name, &mut self.components, quiet >= SETTLE)
            } else {
                None
            };
            changed |= verdict.map(|verdict| executor.apply(name, verdict)).is_some();
            true
        });
        self.scanned_before = true;

        let files = self.executors.values().filter_map(|executor| executor.seen.as_ref());
        self.components
            .keep_only(&files.filter_map(|files| Some((files.component.as_path(), files.component_stamp?))).collect());
        if !self.first_scan_done && self.executors.values().all(|executor| executor.changed_at.is_none()) {
            (self.first_scan_done, changed) = (true, true);
        }
        let entries = self.executors.iter().map(|(name, executor)| (name.clone(), executor.entry.clone()));
        (changed.then(|| Plugins { entries: entries.collect(), first_scan_done: self.first_scan_done }), again)
    }

    /// A directory that cannot be read is most likely being replaced, so what is loaded stays.
    fn names(&mut self) -> Option<BTreeSet<Arc<str>>> {
        let names = executors_in(&self.dir);
        if let (Err(error), false) = (&names, self.unreadable) {
            tracing::warn!("cannot read {} ({error}); the loaded plugins keep serving", self.dir.display());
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

impl Executor {
    /// Returns whether the files have changed.
    fn look(&mut self, dir: &Path, name: &str, must_settle: bool) -> bool {
        let files = Files::look(dir, name, self.seen.as_ref());
        let changed = self.seen.as_ref().is_none_or(|seen| !seen.same_as(&files));
        if changed {
            let now = Instant::now();
            self.changed_at = Some(if must_settle { now } else { now.checked_sub(SETTLE).unwrap_or(now) });
        }
        self.seen = Some(files);
        changed
    }

    /// `None` while the files are compiling or have not settled.
    fn judge(&self, dir: &Path, name: &str, components: &mut Components, settled: bool) -> Option<Verdict> {
        let files = self.seen.as_ref()?;
        let compiled = files
            .component_stamp
            .filter(|_| files.manifest.is_ok())
            .map(|stamp| components.get(&files.component, stamp));
        if !settled {
            return None;
        }
        let manifest_path = dir.join(format!("{name}.toml")).display().to_string();
        let manifest = match check_name("executor", name).map_err(|error| error.0).and(files.manifest.clone()) {
            Ok(manifest) => manifest,
            Err(error) => return Some(Verdict::Refuse(error)),
        };
        // Falling back to the defaults would drop the limits and at-most-once delivery without a word.
        let has_text = |stamp: Option<Stamp>| stamp.is_some_and(|stamp| stamp.bytes > 0);
        if has_text(self.serving_manifest)
            && !has_text(files.manifest_stamp)
            && (compiled.is_some() || files.manifest_stamp.is_some())
        {
            let remedy = "restore it, or to use the defaults, put a comment in it";
            return Some(Verdict::Refuse(format!("{manifest_path} has vanished or is empty: {remedy}")));
        }
        let Some(compiled) = compiled else {
            let missing = format!("{manifest_path}: its component {} is missing", files.component.display());
            // A manifest that names a file that was never there is a broken manifest.
            let was_serving = self.serving_component.as_ref() == Some(&files.component);
            return Some(if was_serving { Verdict::Unload(missing) } else { Verdict::Refuse(missing) });
        };
        let plugin = compiled?.and_then(|program| {
            Plugin::new(name, dir, &manifest, program).map_err(|error| format!("{manifest_path}: {error:#}"))
        });
        Some(plugin.map_or_else(Verdict::Refuse, |plugin| Verdict::Serve(plugin.into())))
    }

    fn apply(&mut self, executor: &str, verdict: Verdict) {
        self.changed_at = None;
        let error = match verdict {
            Verdict::Serve(plugin) => {
                tracing::info!(executor, digest = &plugin.program.digest_hex()[..12], "plugin loaded");
                plugin.doubts.iter().for_each(|doubt| tracing::warn!(executor, "{doubt}"));
                self.serving_manifest = self.seen.as_ref().and_then(|files| files.manifest_stamp);
                self.serving_component = self.seen.as_ref().map(|files| files.component.clone());
                self.entry =
                    Entry { serving: Some(plugin.into()), error: None, loads: self.entry.loads + 1, ..self.entry };
                return;
            }
            Verdict::Refuse(error) => error,
            Verdict::Unload(error) => {
                self.entry.serving = None;
                error
            }
        };
        let consequence =
            if self.entry.serving.is_some() { "the last good version keeps serving" } else { "its tasks wait" };
        tracing::error!(executor, "plugin not loaded, so {consequence}: {}", printable(&error));
        self.entry.error = Some(error);
        self.entry.failed_loads += 1;
    }
}
