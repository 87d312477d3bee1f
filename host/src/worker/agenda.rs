//! When each executor is next worth a claim. An entry that is too early costs one empty claim.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Agenda {
    times: Mutex<HashMap<Arc<str>, u64>>,
    pub(super) changed: Notify,
}

impl Agenda {
    pub fn expect(&self, executor: &str, ms: u64) {
        let mut times = self.times.lock().unwrap();
        match times.get_mut(executor) {
            Some(known) if *known <= ms => return,
            Some(known) => *known = ms,
            None => _ = times.insert(executor.into(), ms),
        }
        self.changed.notify_one();
    }

    /// The executors that are due, and the next time after that.
    pub(super) fn due(&self, now_ms: u64) -> (Vec<Arc<str>>, u64) {
        let times = self.times.lock().unwrap();
        let due = times.iter().filter(|(_, ms)| **ms <= now_ms).map(|(executor, _)| executor.clone());
        (due.collect(), times.values().copied().filter(|ms| *ms > now_ms).min().unwrap_or(u64::MAX))
    }

    /// Call it before the claim is sent, so that news that comes meanwhile is kept.
    pub(super) fn clear(&self, executor: &str) {
        self.times.lock().unwrap().remove(executor);
    }
}
