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
    /// How long the guest has waited for Redis, and whether it does now.
    excused: Mutex<(Duration, bool)>,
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
        self.excused.lock().unwrap().1 = true;
        let result = wait.await;
        let mut excused = self.excused.lock().unwrap();
        *excused = (excused.0 + began.elapsed(), false);
        result
    }

    /// How much later than at its start the guest's deadline now is. `None` while that is still growing.
    pub(super) fn excused(&self) -> Option<Duration> {
        let (time, is_waiting) = *self.excused.lock().unwrap();
        (!is_waiting).then_some(time)
    }
}
