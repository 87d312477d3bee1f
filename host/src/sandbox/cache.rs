//! The cache of compiled code. What is in it runs as native code, so only the daemon's user may write there.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use wasmtime::{Cache, CacheConfig};

/// Without a cache, starting is only slower.
pub fn open(dir: &Path) -> Option<Cache> {
    try_open(dir)
        .inspect_err(|error| tracing::warn!("compiled code will not be cached in {}: {error:#}", dir.display()))
        .ok()
}

fn try_open(dir: &Path) -> anyhow::Result<Cache> {
    let mut config = CacheConfig::new();
    // Wasmtime's cleaner deletes files that it does not know, so it gets a directory of its own.
    config.with_directory(private_dir(dir, "compiled")?);
    Ok(Cache::new(config)?)
}

/// Makes a directory in `parent`, and checks that no other user can write to it or replace it.
pub fn private_dir(parent: &Path, name: &str) -> anyhow::Result<PathBuf> {
    let dir = std::path::absolute(parent)?.join(name);
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    let me = rustix::process::geteuid().as_raw();
    let (outer, inner) = (parent.metadata()?, dir.metadata()?);
    let others_write = |mode: u32| mode & 0o022 != 0;
    let sticky = outer.mode() & 0o1000 != 0;
    ensure!(
        inner.uid() == me
            && !others_write(inner.mode())
            && [me, 0].contains(&outer.uid())
            && (sticky || !others_write(outer.mode())),
        "other users can write there"
    );
    Ok(dir)
}
