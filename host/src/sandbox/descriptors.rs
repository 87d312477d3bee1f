//! How the process's file descriptors are divided, so that no use of them can starve another. The quarter that is not
//! named here is for Redis, plugins and name look-ups.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual soft limit is 1,024, or 256 on macOS, so it is first raised to the hard one.
static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(if cfg!(target_os = "macos") { 10_240 } else { 1 << 20 });
    if current.is_some_and(|current| current < wanted) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
    getrlimit(Resource::Nofile).current.unwrap_or(wanted).min(1 << 20) as usize
});

/// How many connections guests may have open, idle ones included.
pub fn for_guests() -> usize {
    *LIMIT / 2
}

/// How many connections the HTTP API may accept.
pub fn for_api() -> usize {
    *LIMIT / 4
}
