//! The daemon's side of a claim: the tasks that it holds under one token, until each is settled.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::{Notify, mpsc};

use super::Worker;
use super::runner::Runner;
use super::settler::Ended;
use crate::queue::claim::Label;
use crate::registry::Plugin;
use crate::sandbox::stop::Stop;
use crate::task::attempt::Interruption;

pub(super) struct Lease {
    pub worker: Arc<Worker>,
    pub token: Arc<str>,
    /// The version that was serving at the claim. Its tasks finish on it.
    pub plugin: Arc<Plugin>,
    pub runner: Arc<Runner>,
    pub tasks: Vec<Leased>,
    pub claimed_at: Instant,
    /// Under a rate: the time before which its guests must start, and how much of that was asked for as extra.
    pub start_by: Option<(u64, u64)>,
    /// All of a lease's tasks go to one settler, which can therefore tell which are its last.
    pub settler: mpsc::UnboundedSender<Ended>,
    /// Its executor is held or the daemon is stopping, so no more of its guests may start.
    pub is_recalled: AtomicBool,
    pub unsettled: AtomicUsize,
    /// The tasks that have been neither started nor settled.
    pub unstarted: AtomicUsize,
}

pub(super) struct Leased {
    pub label: Label,
    pub stop: Arc<Stop>,
}

impl Lease {
    pub fn stop_all(&self, reason: Interruption) {
        self.tasks.iter().for_each(|task| task.stop.request(reason));
    }
}

/// A worker's leases.
#[derive(Default)]
pub(super) struct Leases {
    by_token: Mutex<HashMap<Arc<str>, Arc<Lease>>>,
    unsettled: AtomicUsize,
    /// Notified when the first lease comes.
    pub no_longer_empty: Notify,
}

impl Leases {
    pub fn insert(&self, lease: Arc<Lease>) {
        self.unsettled.fetch_add(lease.tasks.len(), SeqCst);
        let mut by_token = self.by_token.lock().unwrap();
        by_token.insert(lease.token.clone(), lease);
        if by_token.len() == 1 {
            self.no_longer_empty.notify_one();
        }
    }

    /// Notes that Redis has one more of a lease's endings. The lease goes with its last.
    pub fn note_settled(&self, lease: &Lease) {
        self.unsettled.fetch_sub(1, SeqCst);
        if lease.unsettled.fetch_sub(1, SeqCst) == 1 {
            self.by_token.lock().unwrap().remove(&lease.token);
        }
    }

    pub fn get(&self, token: &str) -> Option<Arc<Lease>> {
        self.by_token.lock().unwrap().get(token).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Lease>> {
        self.by_token.lock().unwrap().values().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.unsettled_tasks() == 0
    }

    pub fn unsettled_tasks(&self) -> usize {
        self.unsettled.load(SeqCst)
    }
}
