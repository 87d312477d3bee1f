//! Whether a worker is making progress.

use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(super) struct Health {
    last_poll: Mutex<Instant>,
    /// When the claims and settlements that Redis has not yet answered were sent.
    unanswered: Mutex<Vec<Instant>>,
}

impl Default for Health {
    fn default() -> Self {
        Self { last_poll: Instant::now().into(), unanswered: Mutex::default() }
    }
}

impl Health {
    pub fn note_poll(&self) {
        *self.last_poll.lock().unwrap() = Instant::now();
    }

    /// Give the result to [`note_answer`](Self::note_answer).
    pub fn note_call(&self) -> Instant {
        let sent = Instant::now();
        self.unanswered.lock().unwrap().push(sent);
        sent
    }

    pub fn note_answer(&self, sent: Instant) {
        self.unanswered.lock().unwrap().extract_if(.., |other| *other == sent).next();
    }

    pub fn oldest_call(&self) -> Option<Instant> {
        self.unanswered.lock().unwrap().first().copied()
    }

    pub fn stalled_for(&self) -> Duration {
        let last_poll = *self.last_poll.lock().unwrap();
        self.oldest_call().map_or(last_poll, |sent| sent.min(last_poll)).elapsed()
    }
}
