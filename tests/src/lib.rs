//! What the tests, the fault campaign and the benchmark share: real Redis and database servers, the real binary and
//! real components, each started for the occasion on loopback.

pub mod api;
pub mod daemon;
pub mod databases;
pub mod mock;
pub mod process;
pub mod proxy;
pub mod servers;
pub mod tls;
pub mod world;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

pub use daemon::Daemon;
pub use world::World;

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("a runtime")
});

/// Long, since it only matters to a test that is about to fail.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the workspace")
}

/// A file that `make` builds.
pub fn built(path: &str) -> PathBuf {
    let path = root().join(path);
    assert!(path.exists(), "{} is missing: run this through make", path.display());
    path
}

/// A Rust example or the probe; or a component in another language, as `<language>/<name>`.
pub fn component(name: &str) -> PathBuf {
    match name.contains('/') {
        true => built(&format!("target/components/{name}.wasm")),
        false => built(&format!("target/wasm32-wasip2/plugin/{}.wasm", name.replace('-', "_"))),
    }
}

/// Polls until there is a value.
#[track_caller]
pub fn eventually<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, what, check)
}

#[track_caller]
pub fn within<T>(patience: Duration, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(began.elapsed() < patience, "gave up waiting for {what}");
        std::thread::sleep((began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}

#[track_caller]
pub fn until(what: &str, mut check: impl FnMut() -> bool) {
    eventually(what, || check().then_some(()));
}

/// Redis runs on this machine, so this is its clock too.
pub fn now_ms() -> u64 {
    now_us() / 1000
}

pub fn now_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("after 1970").as_micros() as u64
}

pub fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

pub fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&<sha2::Sha256 as sha2::Digest>::digest(bytes))
}

/// `assert_has!(text, "part", "another")`
#[macro_export]
macro_rules! assert_has {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains(&*$part), "{:?} is not in:\n{text}", $part);)+
    }};
}

/// `assert_logs!(daemon, "part", "another")`. A daemon writes its log a moment after it acts.
#[macro_export]
macro_rules! assert_logs {
    ($daemon:expr, $($part:expr),+ $(,)?) => {{
        $($daemon.wait_for_log(&$part);)+
    }};
}

pub fn http_client() -> reqwest::blocking::Client {
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    reqwest::blocking::Client::builder().no_proxy().build().expect("a client")
}

/// Shifts a process's wall clock through libfaketime, by an offset such as `+5m`.
pub fn skew_clock(command: &mut std::process::Command, offset: &str) {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    assert!(Path::new(&library).exists(), "{library} is missing: run this through make");
    command.env("LD_PRELOAD", library).env("FAKETIME", offset).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    command.env("FAKETIME_FORCE_MONOTONIC_FIX", "0").env("NO_FAKE_STAT", "1");
}
