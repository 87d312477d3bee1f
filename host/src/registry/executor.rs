//! One executor's files: whether they have changed, and what should serve in view of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::components::Components;
use super::last_good::{LastGood, Pair};
use super::manifest::Manifest;
use super::stamp::Stamp;
use super::{Entry, Plugin};
use crate::task::check_name;
use crate::task::text::printable;

/// Files must stay unchanged this long before they serve, so that a pair that is copied one after the other loads
/// as a pair. Compiling does not wait for it.
pub const SETTLE: Duration = Duration::from_millis(120);

/// What all executors load with.
pub struct Sources {
    pub dir: PathBuf,
    pub components: Components,
    pub last_good: LastGood,
}

pub struct Executor {
    name: Arc<str>,
    pub entry: Entry,
    /// The last pair that loaded, in this run or an earlier one.
    last_good: Option<Pair>,
    last_manifest: Option<Arc<Manifest>>,
    seen: Option<Files>,
    /// `None` once `seen` has loaded or failed.
    pub changed_at: Option<Instant>,
}

/// An executor's files as they stand.
struct Files {
    manifest_stamp: Option<Stamp>,
    manifest: Result<Arc<Manifest>, String>,
    /// The executor has had a manifest, here or on another daemon.
    had_manifest: bool,
    component: PathBuf,
    component_stamp: Option<Stamp>,
    /// Those of the last good manifest too, which may be the one that serves.
    secret_stamps: BTreeMap<PathBuf, Option<Stamp>>,
}

impl Files {
    fn look(dir: &Path, executor: &str, had_manifest: bool, last: Option<&Manifest>, before: Option<&Self>) -> Self {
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
        let secrets = [&*known].into_iter().chain(last).flat_map(|manifest| manifest.sources());
        let secret_stamps =
            secrets.flat_map(|source| source.paths(dir)).map(|path| (path.clone(), Stamp::of(&path))).collect();
        Self {
            had_manifest,
            manifest_stamp,
            manifest,
            component_stamp: Stamp::of(&component),
            component,
            secret_stamps,
        }
    }

    fn lacks_manifest(&self) -> bool {
        self.had_manifest && self.manifest.as_ref().is_ok_and(|manifest| manifest.text.is_empty())
    }

    fn same_as(&self, other: &Self) -> bool {
        let facts = |files: &Self| {
            (files.manifest_stamp, files.manifest.is_ok(), files.lacks_manifest(), files.component_stamp)
        };
        facts(self) == facts(other) && self.secret_stamps == other.secret_stamps
    }
}

enum Verdict {
    Serve(Box<Plugin>, Pair),
    /// The last good version goes on.
    Refuse(String),
    /// The component has been taken away.
    Unload(String),
}

/// Falling back to the defaults would drop the limits and at-most-once delivery without a word.
pub fn lacks_manifest(dir: &Path, executor: &str) -> String {
    let remedy = "restore it, or to use the defaults, put a comment in it";
    format!("{} has vanished or is empty: {remedy}", dir.join(format!("{executor}.toml")).display())
}

impl Executor {
    pub fn new(name: Arc<str>, last_good: Option<Pair>) -> Self {
        let last_manifest = last_good.as_ref().and_then(|pair| Manifest::parse(Path::new(""), &pair.manifest).ok());
        Self {
            name,
            entry: Entry::default(),
            last_manifest: last_manifest.map(Arc::new),
            last_good,
            seen: None,
            changed_at: None,
        }
    }

    /// Returns whether the files have changed.
    pub fn look(&mut self, dir: &Path, has_manifest_elsewhere: bool, must_settle: bool) -> bool {
        let had_manifest =
            has_manifest_elsewhere || self.last_good.as_ref().is_some_and(|pair| !pair.manifest.is_empty());
        let files = Files::look(dir, &self.name, had_manifest, self.last_manifest.as_deref(), self.seen.as_ref());
        let changed = self.seen.as_ref().is_none_or(|seen| !seen.same_as(&files));
        if changed {
            let now = Instant::now();
            self.changed_at = Some(if must_settle { now } else { now.checked_sub(SETTLE).unwrap_or(now) });
        }
        self.seen = Some(files);
        changed
    }

    /// The versions of component files that it may yet load.
    pub fn components(&self, last_good: &LastGood) -> impl Iterator<Item = (PathBuf, Stamp)> {
        let present = self.seen.as_ref().and_then(|files| Some((files.component.clone(), files.component_stamp?)));
        let to_restore = self.last_good.as_ref().filter(|_| self.changed_at.is_some() && self.entry.serving.is_none());
        let copy = to_restore.and_then(|pair| last_good.component(pair));
        present.into_iter().chain(copy.and_then(|path| Stamp::of(&path).map(|stamp| (path, stamp))))
    }

    /// Loads or refuses the files. Returns false while they are compiling or have not settled.
    pub fn load(&mut self, sources: &mut Sources, settled: bool) -> bool {
        let Some(verdict) = self.judge(sources, settled) else { return false };
        let executor = &*self.name.clone();
        let error = match verdict {
            Verdict::Serve(plugin, pair) => {
                self.serve(*plugin, pair, &sources.last_good);
                return true;
            }
            Verdict::Refuse(error) if self.entry.serving.is_some() => {
                self.read_secrets_again(sources);
                error
            }
            Verdict::Refuse(error) => {
                let Some(restored) = self.restore(sources) else { return false };
                self.entry.serving = restored.map(Arc::new);
                error
            }
            Verdict::Unload(error) => {
                // It was taken away on purpose, so a later mistake in the files must not bring it back.
                if self.entry.serving.take().is_some() {
                    sources.last_good.forget(executor);
                    self.last_good.iter_mut().for_each(|pair| pair.digest.clear());
                }
                error
            }
        };
        let consequence =
            if self.entry.serving.is_some() { "the last good version keeps serving" } else { "its tasks wait" };
        tracing::error!(executor, "plugin not loaded, so {consequence}: {}", printable(&error));
        (self.entry.error, self.changed_at) = (Some(error), None);
        self.entry.failed_loads += 1;
        true
    }

    fn judge(&self, Sources { dir, components, .. }: &mut Sources, settled: bool) -> Option<Verdict> {
        let (name, files) = (&*self.name, self.seen.as_ref()?);
        let compiled = files
            .component_stamp
            .filter(|_| files.manifest.is_ok())
            .map(|stamp| components.get(&files.component, stamp));
        if !settled {
            return None;
        }
        let manifest_path = dir.join(format!("{name}.toml")).display().to_string();
        let manifest = match check_name("executor", name).map_err(|error| error.0).and(files.manifest.clone()) {
            Ok(_) if files.lacks_manifest() => return Some(Verdict::Refuse(lacks_manifest(dir, name))),
            Ok(manifest) => manifest,
            Err(error) => return Some(Verdict::Refuse(error)),
        };
        let Some(compiled) = compiled else {
            let missing = format!("{manifest_path}: its component {} is missing", files.component.display());
            // A manifest that names a file that was never there is a broken manifest.
            let was_serving =
                self.last_manifest.as_ref().is_some_and(|last| last.component_path(dir, name) == files.component);
            return Some(if was_serving { Verdict::Unload(missing) } else { Verdict::Refuse(missing) });
        };
        let plugin = compiled?.and_then(|program| {
            Plugin::checked(name, dir, &manifest, program, &components.sandbox)
                .map_err(|error| format!("{manifest_path}: {error:#}"))
        });
        Some(plugin.map_or_else(Verdict::Refuse, |plugin| {
            let pair = Pair { manifest: manifest.text.clone(), digest: plugin.program.digest_hex() };
            Verdict::Serve(plugin.into(), pair)
        }))
    }

    fn serve(&mut self, plugin: Plugin, pair: Pair, last_good: &LastGood) {
        let executor = &*self.name;
        if let Some(Err(error)) = self.seen.as_ref().map(|files| last_good.save(executor, &pair, &files.component)) {
            tracing::warn!(executor, "this version will not outlast a restart as the last good one: {error:#}");
        }
        tracing::info!(executor, digest = &pair.digest[..12], "plugin loaded");
        plugin.doubts.iter().for_each(|doubt| tracing::warn!(executor, "{doubt}"));
        self.entry = Entry { serving: Some(plugin.into()), error: None, loads: self.entry.loads + 1, ..self.entry };
        self.last_manifest = self.seen.as_ref().and_then(|files| files.manifest.clone().ok());
        (self.last_good, self.changed_at) = (Some(pair), None);
    }

    /// A secret may be changed while the last good version serves. If it is now missing or bad, the old one stays.
    fn read_secrets_again(&mut self, Sources { dir, components, .. }: &Sources) {
        if let (Some(serving), Some(manifest)) = (&mut self.entry.serving, &self.last_manifest)
            && manifest.sources().next().is_some()
            && let Ok(plugin) = Plugin::checked(&self.name, dir, manifest, serving.program.clone(), &components.sandbox)
        {
            *serving = plugin.into();
        }
    }

    /// The last good pair from the daemon's disk, if it has one that still loads. `None` while that is compiling.
    fn restore(&self, Sources { dir, components, last_good }: &mut Sources) -> Option<Option<Plugin>> {
        let copy = || {
            // A pair from before the executor had a manifest would be the defaults.
            let had_manifest = self.seen.as_ref()?.had_manifest;
            let pair = self.last_good.as_ref().filter(|pair| !(had_manifest && pair.manifest.is_empty()))?;
            let path = last_good.component(pair)?;
            Some((Stamp::of(&path)?, path, pair, self.last_manifest.as_ref()?))
        };
        let Some((stamp, path, pair, manifest)) = copy() else { return Some(None) };
        let plugin = components.get(&path, stamp)?.and_then(|program| match program.digest_hex() == pair.digest {
            true => Plugin::checked(&self.name, dir, manifest, program, &components.sandbox)
                .map_err(|error| format!("{error:#}")),
            false => Err(format!("{} is damaged", path.display())),
        });
        let executor = &*self.name;
        Some(plugin.inspect_err(|error| tracing::warn!(executor, "the last good version does not load: {error}")).ok())
    }
}
