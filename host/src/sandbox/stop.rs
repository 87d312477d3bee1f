//! Stopping a guest from outside.

use std::sync::OnceLock;
use std::task::Waker;

use futures_util::task::AtomicWaker;

use crate::task::attempt::Interruption;

#[derive(Default)]
pub struct Stop {
    reason: OnceLock<Interruption>,
    waker: AtomicWaker,
    /// The task cannot be handed back, as its delivery is at most once.
    pub(super) is_fatal: bool,
}

impl Stop {
    pub fn new(is_fatal: bool) -> Self {
        Self { is_fatal, ..Self::default() }
    }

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
}
