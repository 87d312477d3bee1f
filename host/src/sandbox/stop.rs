//! Stopping a guest from outside, and keeping its deadline from stopping it for a wait that is not its own.

use std::sync::{Mutex, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;

use crate::task::attempt::Interruption;

#[derive(Default)]
pub struct Stop {
    reason: OnceLock<Interruption>,
    waker: AtomicWaker,
    excused: Mutex<Excused>,
}

/// A guest runs on during a pause, and may itself hold the connections that it waits for. So its pauses are excused for
/// no longer than this in all.
const MOST_PAUSED: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Excused {
    /// How long the guest has waited for Redis, and whether it does now.
    waited: Duration,
    is_waiting: bool,
    /// How long it has had a request paused, and until when it has one.
    paused: Duration,
    paused_until: Option<Instant>,
}

impl Stop {
    /// The first reason stands.
    pub fn request(&self, reason: Interruption) {
        if self.reason.set(reason).is_ok() {
            self.waker.wake();
        }
    }

    pub fn reason(&self) -> Option<Interruption> {
        self.reason.get().copied()
    }

    pub(super) fn wake_on_request(&self, waker: &Waker) {
        self.waker.register(waker);
        if self.reason().is_some() {
            waker.wake_by_ref();
        }
    }

    /// The time that this takes does not count against the guest's timeout.
    pub(super) async fn excusing<T>(&self, wait: impl Future<Output = T>) -> T {
        let began = Instant::now();
        self.excused.lock().unwrap().is_waiting = true;
        let result = wait.await;
        let mut excused = self.excused.lock().unwrap();
        (excused.waited, excused.is_waiting) = (excused.waited + began.elapsed(), false);
        result
    }

    /// Sleeps, and that time does not count against the guest's timeout. Pauses that overlap count once.
    pub(super) async fn pause_excused(&self, pause: Duration) {
        let now = Instant::now();
        {
            let mut excused = self.excused.lock().unwrap();
            // From the end of the last pause if this one follows on, since the tries between them take time too.
            let from = excused.paused_until.replace(now + pause).filter(|last| now < *last + pause).unwrap_or(now);
            excused.paused = (excused.paused + (now + pause).saturating_duration_since(from)).min(MOST_PAUSED);
        }
        tokio::time::sleep(pause).await;
    }

    /// How much later than at its start the guest's deadline now is. `None` while that is still growing.
    pub(super) fn excused(&self) -> Option<Duration> {
        let excused = self.excused.lock().unwrap();
        (!excused.is_waiting).then_some(excused.waited + excused.paused)
    }
}
