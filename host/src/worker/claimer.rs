//! The loop that claims due tasks: only for loaded executors, and only as many as there is room for.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;

use super::intake::Delivery;
use super::job::Job;
use super::lease::{Lease, Leased};
use super::runner::Runner;
use super::scheduler::{List, News, Scheduler};
use super::settler::Ended;
use super::{Host, Settings, Worker};
use crate::queue::claim::{Claim, Want};
use crate::queue::ending::Ending;
use crate::queue::{self, BATCH_TASKS, Scope, persist};
use crate::registry::Plugin;
use crate::sandbox::budget::{Charge, Need};
use crate::task::Key;
use crate::task::report::Waiting;

/// Of claims, and of settlements.
pub(super) const MOST_CALLS_AT_ONCE: usize = 2;
/// From this round trip on, Redis would idle for much of a drain if each call waited for the one before. When it is
/// nearer, a second call only makes other executors' claims wait.
const FAR: Duration = Duration::from_micros(400);
/// Each executor in a call costs Redis as much as several tasks, so this many cost about as much as a batch.
const MOST_OFFERS: usize = 32;
/// Nothing announces that a database is back.
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(100);

pub(super) struct Claimer {
    worker: Arc<Worker>,
    host: Host,
    settings: Settings,
    scheduler: Scheduler,
    /// The fresh executors left the rotation no turn in the last call, so it goes first in the next.
    is_rotation_owed: bool,
    /// Leases take turns among these.
    settlers: [mpsc::UnboundedSender<Ended>; MOST_CALLS_AT_ONCE],
    leases_made: usize,
}

/// Room that is set aside for an executor's tasks while Redis is asked for them.
struct Offer {
    plugin: Arc<Plugin>,
    runner: Arc<Runner>,
    room: Charge,
    list: List,
    token: Arc<str>,
    extra_ms: u64,
}

/// A call's offers, Redis's answer to each, and when it was sent.
type Answered = (Vec<Offer>, Vec<Claim>, Instant);

impl Claimer {
    pub fn new(
        worker: &Arc<Worker>,
        host: &Host,
        settings: Settings,
        settlers: [mpsc::UnboundedSender<Ended>; MOST_CALLS_AT_ONCE],
    ) -> Self {
        let (worker, host, scheduler) = (worker.clone(), host.clone(), Scheduler::default());
        Self { worker, host, settings, scheduler, is_rotation_owed: false, settlers, leases_made: 0 }
    }

    pub async fn run(
        mut self,
        mut news: mpsc::UnboundedReceiver<News>,
        mut deliveries: mpsc::Receiver<Delivery>,
    ) -> queue::Result<()> {
        let (worker, runners) = (self.worker.clone(), self.host.runners.clone());
        let (mut unanswered, mut delivery) = (FuturesUnordered::new(), None);
        loop {
            let mut room_made = pin!(runners.room_made.notified());
            room_made.as_mut().enable();
            std::iter::from_fn(|| news.try_recv().ok()).for_each(|news| self.hear(news));
            let may_ask = unanswered.len() < self.calls_at_once();
            if may_ask && let Some(delivery) = delivery.take().or_else(|| deliveries.try_recv().ok()) {
                let offers = self.make_offers_for(&delivery);
                unanswered.push(self.ask(offers, Some(delivery)));
                continue;
            }
            let next_ms = self.scheduler.advance(worker.clock.now_ms());
            let offers = if may_ask { self.make_offers() } else { Vec::new() };
            if !offers.is_empty() {
                unanswered.push(self.ask(offers, None));
                continue;
            }
            let lacks_room = self.scheduler.len(List::Fresh) + self.scheduler.len(List::Rotation) > 0;
            tokio::select! {
                Some(answered) = unanswered.next() => self.receive(answered?),
                Some(news) = news.recv(), if may_ask => self.hear(news),
                Some(members) = deliveries.recv(), if may_ask => delivery = Some(members),
                () = worker.clock.approach(next_ms), if may_ask => {}
                _ = tokio::time::timeout(LOOK_FOR_ROOM_EVERY, room_made), if may_ask && lacks_room => {}
            }
        }
    }

    fn calls_at_once(&self) -> usize {
        if self.worker.clock.quickest_round_trip() < FAR { 1 } else { MOST_CALLS_AT_ONCE }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Due(due) => due.iter().for_each(|(executor, at_ms)| self.expect(executor, *at_ms)),
            News::RoomMade(executor) => self.scheduler.make_room(&executor),
        }
    }

    fn expect(&mut self, executor: &str, at_ms: u64) {
        if let Some(plugin) = self.host.plugins.borrow().serving(executor) {
            self.scheduler.expect(&plugin.executor, at_ms);
        }
    }

    /// The members' executors join those that are due.
    fn make_offers_for(&mut self, delivery: &Delivery) -> Vec<Offer> {
        for alike in delivery.members.chunk_by(|a, b| a.executor == b.executor) {
            self.expect(&alike[0].executor, 0);
        }
        self.scheduler.advance(self.worker.clock.now_ms());
        self.make_offers()
    }

    /// Each list gets offers for up to a batch. Redis gives one batch in all, but an executor may have less than its offer.
    fn make_offers(&mut self) -> Vec<Offer> {
        // Tasks that have run but cannot be settled must not pile up without end.
        let slots = self.host.runners.budget.slots();
        let mut room =
            slots.saturating_sub(self.worker.leases.unsettled_tasks()).min(slots.div_ceil(2 * self.settings.queues));
        let mut offers = Vec::new();
        let lists = if self.is_rotation_owed { [List::Rotation, List::Fresh] } else { [List::Fresh, List::Rotation] };
        self.is_rotation_owed = self.scheduler.len(List::Rotation) > 0;
        for list in lists {
            // Executors that may have only a task or two share the batch, so that many of them take few calls.
            let share = BATCH_TASKS / self.scheduler.len(list).clamp(1, MOST_OFFERS);
            let (mut position, mut left) = (0, BATCH_TASKS);
            while left > 0
                && offers.len() < MOST_OFFERS
                && let Some((executor, has_backlog)) = self.scheduler.get(list, position)
            {
                // The watcher tells of it again once it is loaded and free.
                let plugin = self.host.plugins.borrow().serving(&executor).cloned();
                let Some(plugin) = plugin.filter(|_| !self.worker.is_held(Scope::Executor(&executor))) else {
                    self.scheduler.take(list, position);
                    self.host.runners.of(&executor).share.set_awaited(0);
                    self.note_shortage(&executor, None);
                    continue;
                };
                let most = if has_backlog { left } else { share.min(left) };
                let Some(offer) = self.offer(plugin, list, most, room) else {
                    position += 1;
                    continue;
                };
                self.scheduler.take(list, position);
                if has_backlog && self.calls_at_once() > 1 {
                    // A second call need not wait to hear that there is more.
                    self.scheduler.expect(&executor, 0);
                }
                (left, room) = (left - offer.room.slots(), room - offer.room.slots());
                offers.push(offer);
            }
        }
        offers
    }

    fn offer(&self, plugin: Arc<Plugin>, list: List, most: usize, room: usize) -> Option<Offer> {
        let runner = self.host.runners.of(&plugin.executor);
        let (wanted, lack) = (runner.appetite(most), plugin.database_shortage());
        if wanted == 0 || lack.is_some() {
            let is_pool_full = plugin.policy.databases.iter().any(|database| database.is_full());
            self.note_shortage(&plugin.executor, lack.or(is_pool_full.then_some(Waiting::Pool)));
            return None;
        }
        // An at-most-once guest cannot be stopped and run again, so it gets all the memory that it may use.
        let need = match plugin.limits.at_most_once {
            true => Need::All(plugin.policy.memory),
            false => Need::AtLeast(plugin.program.initial_memory),
        };
        let room = runner.share.reserve(wanted.min(room), need, self.settings.queues);
        let room = room.inspect_err(|lack| self.note_shortage(&plugin.executor, Some(*lack))).ok()?;
        let (token, extra_ms) = (Key::random().to_string().into(), runner.pace.extra_ms());
        Some(Offer { plugin, runner, room, list, token, extra_ms })
    }

    fn note_shortage(&self, executor: &Arc<str>, lack: Option<Waiting>) {
        let mut shortages = self.worker.shortages.lock().unwrap();
        match lack {
            Some(lack) => shortages.insert(executor.clone(), lack),
            None => shortages.remove(executor),
        };
    }

    fn ask(
        &self,
        offers: Vec<Offer>,
        delivery: Option<Delivery>,
    ) -> impl Future<Output = queue::Result<Answered>> + use<> {
        let (worker, lease, sent) = (self.worker.clone(), self.settings.lease, self.worker.health.note_call());
        async move {
            let wants = offers.iter().map(|Offer { plugin, room, token, extra_ms, .. }| {
                let Plugin { executor, program, limits, .. } = &**plugin;
                Want { executor, token, most: room.slots(), digest: &program.digest, limits, extra_ms: *extra_ms }
            });
            let wants: Vec<Want> = wants.collect();
            if let Some(Delivery { members, reply }) = delivery {
                match worker.queue.take_and_claim(&members, &wants, lease).await {
                    Ok((claims, taken_until_ms)) => {
                        _ = reply.send((members, Ok(taken_until_ms)));
                        return Ok((offers, claims, sent));
                    }
                    // A refusal may concern only the members, and must not hold up other tasks.
                    Err(error) => _ = reply.send((members, Err(error))),
                }
            }
            let claims = persist("claim tasks", || worker.queue.claim(&wants, lease)).await?;
            Ok((offers, claims, sent))
        }
    }

    fn receive(&mut self, (offers, claims, sent): Answered) {
        let now_ms = self.worker.clock.now_ms();
        for (offer, claim) in offers.iter().zip(&claims).rev() {
            let executor = &offer.plugin.executor;
            let was_turn = self.scheduler.note_claim(executor, offer.list, offer.room.slots(), claim, now_ms);
            self.is_rotation_owed &= !(was_turn && offer.list == List::Rotation);
            if claim.next_ms != Some(0) {
                self.note_shortage(executor, None);
            }
        }
        offers.into_iter().zip(claims).for_each(|(offer, claim)| self.lease_out(offer, claim));
        // Only now, so that whoever waits for this call finds its leases.
        self.worker.health.note_answer(sent);
        // Room that was set aside and not used may be what another queue waits for.
        self.host.runners.room_made.notify_waiters();
    }

    /// Makes a lease of a claim, and sends its tasks on their way.
    fn lease_out(&mut self, Offer { plugin, runner, mut room, token, extra_ms, .. }: Offer, claim: Claim) {
        if claim.tasks.is_empty() {
            return;
        }
        let worker = &self.worker;
        let open = |task: queue::claim::Claimed| {
            let (label, opened) = task.open(&worker.name, &plugin.executor);
            (Leased { label, stop: Arc::default() }, opened)
        };
        let (tasks, opened): (Vec<_>, Vec<_>) = claim.tasks.into_iter().map(open).unzip();
        self.leases_made += 1;
        let lease = Arc::new(Lease {
            worker: worker.clone(),
            token,
            runner: runner.clone(),
            claimed_at: Instant::now(),
            start_by: claim.start_by_ms.map(|start_by_ms| (start_by_ms, extra_ms)),
            settler: self.settlers[self.leases_made % self.calls_at_once()].clone(),
            is_recalled: worker.is_held(Scope::Executor(&plugin.executor)).into(),
            unsettled: tasks.len().into(),
            unstarted: tasks.len().into(),
            plugin,
            tasks,
        });
        worker.leases.insert(lease.clone());

        let mut jobs = Vec::with_capacity(opened.len());
        for (index, opened) in opened.into_iter().enumerate() {
            let lease = lease.clone();
            match opened {
                Ok(opened) => {
                    let (ticket, transactions) = Default::default();
                    jobs.push(Job { lease, index, opened, ticket, charge: room.take_one(), transactions });
                }
                Err(damage) => Ended::unstarted(lease, index, Ending::Unrunnable(damage.0)).send(),
            }
        }
        let unchecked = worker.admission.set_aside(&mut jobs);
        runner.push(jobs);
        if !unchecked.is_empty() {
            // The check may go to another server, which may be down, and that must not hold up claims.
            let (worker, count) = (worker.clone(), unchecked.len());
            let admitted = async move { worker.admission.check(unchecked, worker.clock.now_ms()).await };
            self.host.runners.spawn_on(&tokio::runtime::Handle::current(), runner.push_later(count, admitted));
        }
    }
}
