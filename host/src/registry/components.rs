//! Compiling each version of each component file once, off the scanner's thread.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};

use anyhow::Context;

use super::stamp::Stamp;
use crate::sandbox::{MAX_COMPONENT_BYTES, Program, Sandbox};
use crate::text_file::read_bytes;

/// A large component takes some hundred MiB to compile. Small ones have their own allowance, and so never wait
/// behind it.
const LARGE_BYTES: u64 = 4 << 20;
const MOST_AT_ONCE: usize = 2;

pub type Compiled = Result<Arc<Program>, String>;

/// The digest is of the very bytes that were compiled.
pub fn compile(path: &Path, sandbox: &Sandbox) -> anyhow::Result<Program> {
    read_bytes(path, MAX_COMPONENT_BYTES)
        .and_then(|bytes| sandbox.compile(&bytes))
        .with_context(|| path.display().to_string())
}

pub struct Components {
    pub sandbox: Arc<Sandbox>,
    /// Told when a compilation ends.
    hint: mpsc::SyncSender<()>,
    versions: HashMap<(PathBuf, Stamp), Arc<OnceLock<Compiled>>>,
}

impl Components {
    pub fn new(sandbox: Arc<Sandbox>, hint: mpsc::SyncSender<()>) -> Self {
        Self { sandbox, hint, versions: HashMap::new() }
    }

    /// `None` until it is ready.
    pub fn get(&mut self, path: &Path, stamp: Stamp) -> Option<Compiled> {
        let version = (path.to_owned(), stamp);
        if let Some(compiled) = self.versions.get(&version) {
            return compiled.get().cloned();
        }
        let is_large = |stamp: &Stamp| stamp.bytes > LARGE_BYTES;
        let alike = self
            .versions
            .iter()
            .filter(|((_, other), compiled)| compiled.get().is_none() && is_large(other) == is_large(&stamp));
        if alike.count() < MOST_AT_ONCE {
            let compiled = self.versions.entry(version).or_default().clone();
            let (path, sandbox, hint) = (path.to_owned(), self.sandbox.clone(), self.hint.clone());
            std::thread::spawn(move || {
                let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| compile(&path, &sandbox)))
                    .unwrap_or_else(|_| Err(anyhow::anyhow!("{}: the compiler crashed on it", path.display())));
                compiled.get_or_init(|| result.map(Arc::new).map_err(|error| format!("{error:#}")));
                _ = hint.try_send(());
            });
        }
        None
    }

    /// Forgets the versions that no executor's files name any more.
    pub fn keep_only(&mut self, wanted: &HashSet<(PathBuf, Stamp)>) {
        self.versions.retain(|version, compiled| compiled.get().is_none() || wanted.contains(version));
    }
}
