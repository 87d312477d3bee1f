//! The cache of compiled code. What is in it runs as native code, so only the daemon's user may write there.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::ensure;
use wasmtime::{Cache, CacheConfig};

/// Without a cache, starting is only slower.
pub fn open(dir: &Path) -> Option<Cache> {
    try_open(dir)
        .inspect_err(|error| tracing::warn!("compiled code will not be cached in {}: {error:#}", dir.display()))
        .ok()
}

fn try_open(dir: &Path) -> anyhow::Result<Cache> {
    // Wasmtime's cleaner deletes files that it does not know, so it gets a directory of its own.
    let compiled = std::path::absolute(dir)?.join("compiled");
    DirBuilder::new().recursive(true).mode(0o700).create(&compiled)?;
    let me = rustix::process::geteuid().as_raw();
    let (outer, inner) = (dir.metadata()?, compiled.metadata()?);
    let others_write = |mode: u32| mode & 0o022 != 0;
    let sticky = outer.mode() & 0o1000 != 0;
    ensure!(
        inner.uid() == me
            && !others_write(inner.mode())
            && [me, 0].contains(&outer.uid())
            && (sticky || !others_write(outer.mode())),
        "other users can write there"
    );
    let mut config = CacheConfig::new();
    config.with_directory(compiled);
    Ok(Cache::new(config)?)
}
