//! Telling whether a file has changed without reading it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Follows links. The change time catches a copy that keeps the size and the modification time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub bytes: u64,
    inode: (u64, u64),
    times: [i64; 4],
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        Some(Self { bytes: file.len(), inode: (file.dev(), file.ino()), times })
    }
}
