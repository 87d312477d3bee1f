//! The last pair of each executor that loaded, kept on the daemon's own disk so that it outlasts a restart.
//!
//! Each plugin directory has a folder under `last-good` in the cache directory. It holds `<executor>.json`, each
//! component as `<digest>.wasm`, and `source`, a link to the plugin directory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::sandbox::{MAX_COMPONENT_BYTES, private_dir};
use crate::text_file::read_bytes;

#[derive(Serialize, Deserialize)]
pub struct Pair {
    /// Its text, which is empty if there was none. It names secrets, and never holds them.
    pub manifest: String,
    pub digest: String,
}

/// Without a folder it keeps nothing.
pub struct LastGood(Option<PathBuf>);

fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(bytes))
}

impl LastGood {
    pub fn open(cache_dir: Option<&Path>, plugins: &Path) -> Self {
        let folder =
            cache_dir.ok_or_else(|| anyhow::anyhow!("give --cache-dir")).and_then(|dir| make_folder(dir, plugins));
        Self(
            folder
                .inspect_err(|error| tracing::warn!("the last good plugins will not outlast a restart: {error:#}"))
                .ok(),
        )
    }

    /// By executor. One that is damaged is left out.
    pub fn pairs(&self) -> BTreeMap<String, Pair> {
        let pair = |path: PathBuf| {
            let executor = path.file_name()?.to_str()?.strip_suffix(".json")?;
            Some((executor.to_owned(), serde_json::from_slice(&std::fs::read(&path).ok()?).ok()?))
        };
        self.0.iter().flat_map(|folder| files_in(folder)).filter_map(pair).collect()
    }

    pub fn component(&self, pair: &Pair) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{}.wasm", pair.digest)))
    }

    /// `component` is the file that the pair was loaded from.
    pub fn save(&self, executor: &str, pair: &Pair, component: &Path) -> anyhow::Result<()> {
        let (Some(folder), Some(copy)) = (&self.0, self.component(pair)) else { return Ok(()) };
        let _alone = lock(folder)?;
        // A power cut may have left an earlier copy short.
        if copy.metadata().map(|copy| copy.len()).ok() != Some(component.metadata()?.len()) {
            let bytes = read_bytes(component, MAX_COMPONENT_BYTES)?;
            ensure!(sha256(&bytes) == pair.digest, "{} has changed again", component.display());
            replace(folder, &copy, &bytes)?;
        }
        replace(folder, &folder.join(format!("{executor}.json")), &serde_json::to_vec(pair)?)
    }

    pub fn forget(&self, executor: &str) {
        self.0.iter().for_each(|folder| _ = std::fs::remove_file(folder.join(format!("{executor}.json"))));
    }

    /// Deletes the components that no pair has any more.
    pub fn tidy(&self) {
        let Some((folder, Ok(_alone))) = self.0.as_ref().map(|folder| (folder, lock(folder))) else { return };
        let used: Vec<PathBuf> = self.pairs().values().filter_map(|pair| self.component(pair)).collect();
        let is_unused = |path: &PathBuf| path.extension().is_some_and(|kind| kind == "wasm") && !used.contains(path);
        files_in(folder).filter(is_unused).for_each(|path| _ = std::fs::remove_file(path));
    }
}

/// Also deletes the folders of plugin directories that are gone.
fn make_folder(cache_dir: &Path, plugins: &Path) -> anyhow::Result<PathBuf> {
    // Links are not followed, so that pointing one at a new release keeps the folder.
    let (all, plugins) =
        (private_dir(cache_dir, "last-good")?, std::path::absolute(plugins)?.components().collect::<PathBuf>());
    let is_orphan = |source: PathBuf| source.is_symlink() && source.try_exists().is_ok_and(|exists| !exists);
    files_in(&all).filter(|other| is_orphan(other.join("source"))).for_each(|other| _ = std::fs::remove_dir_all(other));
    let folder = all.join(&sha256(plugins.as_os_str().as_encoded_bytes())[..16]);
    std::fs::create_dir_all(&folder)?;
    _ = std::os::unix::fs::symlink(plugins, folder.join("source"));
    Ok(folder)
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|file| file.path())
}

/// Daemons that share a plugin directory share its folder.
fn lock(folder: &Path) -> std::io::Result<File> {
    let file = File::open(folder)?;
    file.lock().map(|()| file)
}

fn replace(folder: &Path, path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    Ok(draft.persist(path).map(drop)?)
}
