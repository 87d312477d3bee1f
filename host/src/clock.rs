//! Redis's clock as a daemon estimates it, and waiting for a time on it. Redis still decides what is due: an
//! error here can only make a daemon ask late, or ask twice.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};

pub struct Clock {
    origin: Instant,
    /// Redis's time at `origin`, in microseconds.
    origin_us: AtomicI64,
    /// How far beyond that estimate Redis's clock is when the quickest of recent requests reaches it.
    lead_us: AtomicI64,
    quickest_trip_us: AtomicU64,
}

impl Clock {
    pub fn new(now_ms: u64) -> Self {
        Self {
            origin: Instant::now(),
            origin_us: AtomicI64::new(now_ms as i64 * 1000),
            lead_us: AtomicI64::new(0),
            quickest_trip_us: AtomicU64::new(u64::MAX),
        }
    }

    /// Redis read `redis_us` at some moment between the two. The estimate moves only as far as that proves it wrong,
    /// so a slow reply does not set it back.
    pub fn observe(&self, redis_us: u64, asked: Instant, answered: Instant) {
        let origin_if_read_at = |moment: Instant| redis_us as i64 - (moment - self.origin).as_micros() as i64;
        let (earliest, latest) = (origin_if_read_at(answered), origin_if_read_at(asked));
        let estimate = self.origin_us.load(Relaxed);
        let estimate = if (earliest..=latest).contains(&estimate) { estimate } else { earliest };
        self.origin_us.store(estimate, Relaxed);
        // The lead falls at once, and rises by a sixteenth and 5 µs at most, so that one slow trip makes nothing early.
        let lead = self.lead_us.load(Relaxed);
        self.lead_us.store((latest - estimate).min(lead + lead / 16 + 5), Relaxed);
        self.quickest_trip_us.fetch_min((answered - asked).as_micros() as u64, Relaxed);
    }

    pub fn quickest_round_trip(&self) -> Duration {
        Duration::from_micros(self.quickest_trip_us.load(Relaxed))
    }

    pub fn us_at(&self, moment: Instant) -> u64 {
        (self.origin_us.load(Relaxed) + (moment - self.origin).as_micros() as i64) as u64
    }

    fn arrival_us(&self, sent: Instant) -> u64 {
        self.us_at(sent) + self.lead_us.load(Relaxed) as u64
    }

    /// The time that Redis will see if it is asked now. A quick request may find it a little earlier.
    pub fn now_ms(&self) -> u64 {
        self.arrival_us(Instant::now()) / 1000
    }

    /// May return early for a distant time, since the estimate may change meanwhile: call it in a loop.
    pub async fn approach(&self, ms: u64) {
        // Tokio's timer rounds up to a millisecond, and its wait for events does so again.
        const COARSE_MARGIN: Duration = Duration::from_micros(2500);
        let now = Instant::now();
        let left = Duration::from_micros(ms.saturating_mul(1000).saturating_sub(self.arrival_us(now)));
        if left > COARSE_MARGIN + Duration::from_millis(1) {
            tokio::time::sleep((left - COARSE_MARGIN).min(Duration::from_secs(1))).await;
        } else if !left.is_zero() {
            _ = ALARMS.at(now + left).await;
        }
    }
}

/// The earliest time at which a loop has been asked to act.
pub struct WakeUp {
    at_ms: AtomicU64,
    moved: Notify,
}

impl Default for WakeUp {
    fn default() -> Self {
        Self { at_ms: AtomicU64::new(u64::MAX), moved: Notify::new() }
    }
}

impl WakeUp {
    /// A later time than the one that is set changes nothing.
    pub fn set(&self, ms: Option<u64>) {
        if ms.is_some_and(|ms| self.at_ms.fetch_min(ms, Relaxed) > ms) {
            self.moved.notify_one();
        }
    }

    /// Waits until `early_ms` before that time, and clears and returns it.
    pub async fn wait(&self, clock: &Clock, early_ms: u64) -> u64 {
        let wake_ms = || self.at_ms.load(Relaxed).saturating_sub(early_ms);
        while wake_ms() > clock.now_ms() {
            tokio::select! {
                () = clock.approach(wake_ms()) => {}
                () = self.moved.notified() => {}
            }
        }
        self.at_ms.swap(u64::MAX, Relaxed)
    }
}

/// One thread that waits on the operating system's fine timer for everyone.
#[derive(Default)]
struct Alarms {
    set: Mutex<BTreeMap<Instant, Vec<oneshot::Sender<()>>>>,
    changed: Condvar,
}

static ALARMS: LazyLock<Alarms> = LazyLock::new(|| {
    std::thread::Builder::new().name("alarm".into()).spawn(|| ALARMS.ring()).expect("a thread for the timer");
    Alarms::default()
});

impl Alarms {
    fn at(&self, when: Instant) -> oneshot::Receiver<()> {
        let (ring, rung) = oneshot::channel();
        let mut set = self.set.lock().unwrap();
        let is_first = set.first_key_value().is_none_or(|(first, _)| when < *first);
        set.entry(when).or_default().push(ring);
        drop(set);
        if is_first {
            self.changed.notify_one();
        }
        rung
    }

    fn ring(&self) {
        // Linux would otherwise allow itself 50 µs more.
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::set_current_timer_slack(Some(std::num::NonZeroU64::MIN));
        let mut set = self.set.lock().unwrap();
        loop {
            set = match set.first_key_value().map(|(when, _)| when.checked_duration_since(Instant::now())) {
                None => self.changed.wait(set).unwrap(),
                Some(Some(left)) => self.changed.wait_timeout(set, left).unwrap().0,
                Some(None) => {
                    let due = set.pop_first();
                    drop(set);
                    due.into_iter().flat_map(|(_, rings)| rings).for_each(|ring| _ = ring.send(()));
                    self.set.lock().unwrap()
                }
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_sent_so_as_to_arrive_on_time_and_one_slow_trip_does_not_make_it_early() {
        let clock = Clock::new(1000);
        let at = |us| clock.origin + Duration::from_micros(us);
        let trip = |sent, there, back| clock.observe(1_000_000 + sent + there, at(sent), at(sent + there + back));
        (0..100).for_each(|n| trip(n * 10_000, 500, 500));
        assert_eq!(clock.arrival_us(at(2_000_000)), 3_000_500);
        trip(1_000_000, 80_000, 500);
        assert!(clock.arrival_us(at(2_000_000)) < 3_000_600);
        trip(1_100_000, 100, 100);
        assert_eq!(clock.arrival_us(at(2_000_000)), 3_000_100);
    }
}
