//! The loop that tells a queue that this daemon lives, and what it has loaded.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::queue::{self, Queue, persist};
use crate::registry::Plugins;
use crate::task::Key;
use crate::task::report::Daemon;

const BEAT_EVERY: Duration = Duration::from_secs(2);
const LIVE_FOR: Duration = Duration::from_secs(7);

pub struct Identity(Daemon);

impl Identity {
    pub fn new() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let pid = std::process::id();
        Self(Daemon {
            // Containers share host names and process ids.
            id: format!("{host}-{pid}-{}", &Key::random().to_string()[..4]),
            host,
            pid,
            version: env!("CARGO_PKG_VERSION").into(),
            started_ms: crate::task::time::local_ms(),
            plugins: Vec::new(),
        })
    }

    pub async fn beat(self: Arc<Self>, queue: Queue, mut plugins: watch::Receiver<Arc<Plugins>>) -> queue::Result<()> {
        let mut stored = false;
        loop {
            let report = (!stored).then(|| Daemon { plugins: plugins.borrow_and_update().report(), ..self.0.clone() });
            let report = report.map(|report| serde_json::to_string(&report).expect("plain data"));
            stored = persist("send a heartbeat", || queue.heartbeat(&self.0.id, LIVE_FOR, report.as_deref())).await?;
            if stored || report.is_some() {
                tokio::select! {
                    () = tokio::time::sleep(BEAT_EVERY) => {}
                    Ok(()) = plugins.changed() => stored = false,
                }
            }
        }
    }

    /// Failing to is harmless: the report lapses.
    pub async fn withdraw(&self, queue: &Queue) {
        _ = queue.heartbeat(&self.0.id, Duration::ZERO, None).await;
    }
}
