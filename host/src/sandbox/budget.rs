//! A daemon's slots and memory, and how executors share them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::stop::Stop;
use crate::task::attempt::Interruption;
use crate::task::report::Waiting;

#[derive(Default)]
struct Usage {
    slots: AtomicUsize,
    bytes: AtomicUsize,
}

pub struct Budget {
    slots: usize,
    bytes: usize,
    used: Usage,
    /// The part of `used` that is in idle instances.
    parked: Usage,
    /// The sum of the shares' `awaited`.
    awaited: AtomicUsize,
    /// The guests that may be stopped to make room, by the address of their `Stop`.
    large: Mutex<HashMap<usize, LargeGuest>>,
}

struct LargeGuest {
    bytes: usize,
    share: Arc<Share>,
    stop: Arc<Stop>,
}

/// One executor's part of the budget.
pub struct Share {
    budget: Arc<Budget>,
    used: Usage,
    /// What its guests have lately grown to, and so what a claim sets aside for each.
    typical_bytes: AtomicUsize,
    /// What it needs to run even one guest, and has not got. Other executors leave that free as their guests end, or it
    /// would never come together.
    awaited: AtomicUsize,
}

/// Slots and bytes that are taken until this is dropped.
pub struct Charge {
    share: Arc<Share>,
    slots: usize,
    bytes: usize,
    /// Its key in `large`.
    listed: Option<usize>,
    is_parked: bool,
    /// It has all that its guest may use, so that guest is never stopped for memory.
    is_guaranteed: bool,
}

/// The memory to set aside for each guest.
#[derive(Clone, Copy)]
pub enum Need {
    /// What it starts with, or what its executor's guests have lately grown to. It may be stopped if it grows further.
    AtLeast(usize),
    /// Its whole limit.
    All(usize),
}

/// Stopping a smaller guest would free too little to matter, unless it has outgrown what was set aside.
const LARGE_BYTES: usize = 4 << 20;

impl Budget {
    pub fn new(slots: usize, bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            slots,
            bytes,
            used: Usage::default(),
            parked: Usage::default(),
            awaited: 0.into(),
            large: Mutex::default(),
        })
    }

    pub fn share(self: &Arc<Self>) -> Arc<Share> {
        Arc::new(Share { budget: self.clone(), used: Usage::default(), typical_bytes: 0.into(), awaited: 0.into() })
    }

    /// The most that one executor, and so one guest, may have.
    pub fn bytes_per_executor(&self) -> usize {
        self.bytes / 2
    }

    pub fn slots(&self) -> usize {
        self.slots
    }
}

/// How much more an executor may take: up to half of what the others leave. The last eighth is kept for executors
/// that have next to nothing (a 512th, which is 4 of the default slots), so that many greedy ones still leave room.
fn room(total: usize, used: usize, own: usize) -> usize {
    let free = total.saturating_sub(used);
    let fair = (free + own).div_ceil(2).saturating_sub(own).min(free.saturating_sub(total / 8));
    fair.max((total / 512).max(1).saturating_sub(own).min(free))
}

impl Share {
    /// Takes room for up to `most` guests, or says what is lacking for even one. Where `claimants` may each sit on a
    /// reservation, as a queue does whose server hangs, one takes only its part.
    pub fn reserve(self: &Arc<Self>, most: usize, need: Need, claimants: usize) -> Result<Charge, Waiting> {
        let (budget, own_slots) = (&self.budget, self.used.slots.load(Relaxed));
        let most = most.min(room(budget.slots, budget.used.slots.load(Relaxed), own_slots).div_ceil(claimants));
        // Claims stop at three quarters, which leaves running guests room to grow.
        let (total, used) = (budget.bytes / 4 * 3, budget.used.bytes.load(Relaxed));
        self.set_awaited(0);
        let bytes = room(total, used + budget.awaited.load(Relaxed), self.used.bytes.load(Relaxed));
        let (Need::AtLeast(least) | Need::All(least)) = need;
        let least = least.clamp(1, budget.bytes_per_executor());
        let is_guaranteed = matches!(need, Need::All(_));
        let each = if is_guaranteed { least } else { self.typical_bytes.load(Relaxed).max(least) };
        let mut charge = match most.min((bytes / each).div_ceil(claimants)) {
            _ if most == 0 => return Err(Waiting::Slots),
            // However large its guests have been, an executor with none may run one.
            0 if own_slots == 0 && used + least <= total => self.charge(1, bytes.max(least)),
            0 => {
                self.set_awaited(if own_slots == 0 { least } else { 0 });
                return Err(Waiting::Memory);
            }
            slots => self.charge(slots, slots * each),
        };
        charge.is_guaranteed = is_guaranteed;
        Ok(charge)
    }

    /// With zero, for an executor that no longer asks for room.
    pub fn set_awaited(&self, bytes: usize) {
        self.budget.awaited.fetch_add(bytes, Relaxed);
        self.budget.awaited.fetch_sub(self.awaited.swap(bytes, Relaxed), Relaxed);
    }

    /// Takes a slot whether or not there is room, for a task that has run and must wait to be recorded.
    pub fn occupy_slot(self: &Arc<Self>) -> Charge {
        self.charge(1, 0)
    }

    /// Takes memory for an instance that waits to be reused; such instances have an eighth of the budget. It is no
    /// executor's, since it must not keep its own from claiming.
    pub fn park(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let budget = &self.budget;
        let parked = budget.parked.bytes.fetch_add(bytes, Relaxed) + bytes;
        budget.used.bytes.fetch_add(bytes, Relaxed);
        let charge =
            Charge { share: self.clone(), slots: 0, bytes, listed: None, is_parked: true, is_guaranteed: false };
        (parked <= budget.bytes / 8).then_some(charge)
    }

    fn charge(self: &Arc<Self>, slots: usize, bytes: usize) -> Charge {
        for usage in [&self.used, &self.budget.used] {
            usage.slots.fetch_add(slots, Relaxed);
            usage.bytes.fetch_add(bytes, Relaxed);
        }
        Charge { share: self.clone(), slots, bytes, listed: None, is_parked: false, is_guaranteed: false }
    }

    /// Follows a rise at once, and a fall by a sixteenth for each attempt, so that a rare large guest is not forgotten at once.
    pub fn note_peak(&self, bytes: usize) {
        let typical = self.typical_bytes.load(Relaxed);
        if bytes != typical {
            self.typical_bytes.store(bytes.max(typical - typical / 16), Relaxed);
        }
    }
}

impl Charge {
    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn share(&self) -> &Arc<Share> {
        &self.share
    }

    pub fn guest_limit(&self) -> usize {
        self.share.budget.bytes_per_executor()
    }

    /// Splits off one slot and its bytes.
    pub fn take_one(&mut self) -> Self {
        let bytes = self.bytes / self.slots;
        self.slots -= 1;
        self.bytes -= bytes;
        Self {
            share: self.share.clone(),
            slots: 1,
            bytes,
            listed: None,
            is_parked: false,
            is_guaranteed: self.is_guaranteed,
        }
    }

    /// Charges a guest that now has `bytes` in all. While that overspends the budget or the executor's half, the
    /// largest guest whose memory is not guaranteed is stopped, which may be this one.
    pub fn grow_to(&mut self, bytes: usize, stop: &Arc<Stop>) {
        if bytes <= self.bytes && (bytes < LARGE_BYTES || self.is_guaranteed) {
            return;
        }
        let (share, budget) = (&self.share, &self.share.budget);
        let more = bytes.saturating_sub(self.bytes);
        self.bytes += more;
        let own = share.used.bytes.fetch_add(more, Relaxed) + more;
        let all = budget.used.bytes.fetch_add(more, Relaxed) + more;

        let mut large = budget.large.lock().unwrap();
        if !self.is_guaranteed {
            let key = *self.listed.insert(Arc::as_ptr(stop).addr());
            large.insert(key, LargeGuest { bytes: self.bytes, share: share.clone(), stop: stop.clone() });
        }
        if more > 0 && own > budget.bytes_per_executor() {
            stop_largest(
                large.values().filter(|guest| Arc::ptr_eq(&guest.share, share)),
                own - budget.bytes_per_executor(),
            );
        }
        if more > 0 && all > budget.bytes {
            stop_largest(large.values(), all - budget.bytes);
        }
    }
}

fn stop_largest<'a>(guests: impl Iterator<Item = &'a LargeGuest>, mut excess: usize) {
    let mut guests: Vec<_> = guests.collect();
    // Those that are stopping already are about to free their part.
    guests.sort_by_key(|guest| (guest.stop.reason().is_none(), std::cmp::Reverse(guest.bytes)));
    for guest in guests {
        if excess == 0 {
            return;
        }
        guest.stop.request(Interruption::MemoryBudget);
        // Fewer of its kind are claimed at once, so that next time it can finish or meet its own limit.
        guest.share.note_peak(guest.bytes * 2);
        excess = excess.saturating_sub(guest.bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(key) = self.listed {
            self.share.budget.large.lock().unwrap().remove(&key);
        }
        let Share { budget, used, .. } = &*self.share;
        for usage in [&budget.used, if self.is_parked { &budget.parked } else { used }] {
            usage.slots.fetch_sub(self.slots, Relaxed);
            usage.bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: Need = Need::AtLeast(1 << 20);

    fn slots(reserved: Result<Charge, Waiting>) -> Result<usize, Waiting> {
        reserved.map(|charge| charge.slots())
    }

    #[test]
    fn one_executor_takes_half_and_fifty_greedy_ones_leave_room() {
        let budget = Budget::new(2048, 1 << 40);
        let charges: Vec<_> = (0..50).map(|_| budget.share().reserve(usize::MAX, SMALL, 1).unwrap()).collect();
        assert_eq!(charges[0].slots(), 1024);
        assert!(budget.share().reserve(usize::MAX, SMALL, 1).is_ok());
    }

    #[test]
    fn a_single_slot_can_be_taken_once() {
        let budget = Budget::new(1, 1 << 30);
        let first = budget.share().reserve(9, SMALL, 1).unwrap();
        assert_eq!((first.slots(), slots(budget.share().reserve(9, SMALL, 1))), (1, Err(Waiting::Slots)));
        drop(first);
        assert_eq!(slots(budget.share().reserve(9, SMALL, 1)), Ok(1));
    }

    #[test]
    fn an_executor_whose_guests_were_huge_still_runs_one_beside_others_and_its_parked_instances() {
        let budget = Budget::new(2048, 256 << 20);
        let (bombed, other) = (budget.share(), budget.share());
        let _held = (bombed.park(3 << 20).unwrap(), other.reserve(300, SMALL, 1));
        bombed.note_peak(256 << 20);
        let first = bombed.reserve(9, SMALL, 1).unwrap();
        assert_eq!((first.slots(), slots(bombed.reserve(9, SMALL, 1))), (1, Err(Waiting::Memory)));
    }

    #[test]
    fn a_claim_that_hangs_leaves_room_for_another_queues() {
        let share = Budget::new(2048, 256 << 20).share();
        let _hanging = share.reserve(256, SMALL, 2);
        assert!(slots(share.reserve(256, SMALL, 2)).unwrap() > 10);
    }

    #[test]
    fn a_guest_with_all_its_memory_set_aside_is_never_stopped() {
        let share = Budget::new(8, 100 << 20).share();
        let mut small = share.reserve(1, SMALL, 1).unwrap();
        let mut large = share.reserve(9, Need::All(30 << 20), 1).unwrap();
        let (large_stop, small_stop) = (Arc::default(), Arc::default());
        small.grow_to(10 << 20, &small_stop);
        large.grow_to(45 << 20, &large_stop);
        assert_eq!(
            (large.slots(), large_stop.reason(), small_stop.reason()),
            (1, None, Some(Interruption::MemoryBudget))
        );
    }

    #[test]
    fn overspending_stops_the_largest_guest_only() {
        let share = Budget::new(8, 100 << 20).share();
        let mut both = share.reserve(2, SMALL, 1).unwrap();
        let (mut large, mut small) = (both.take_one(), both.take_one());
        let (large_stop, small_stop) = (Arc::default(), Arc::default());
        large.grow_to(40 << 20, &large_stop);
        small.grow_to(9 << 20, &small_stop);
        assert_eq!(large_stop.reason(), None);
        small.grow_to(20 << 20, &small_stop);
        assert_eq!((large_stop.reason(), small_stop.reason()), (Some(Interruption::MemoryBudget), None));
    }
}
