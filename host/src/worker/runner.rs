//! Running claimed tasks. Each executor has a run queue, and a loop on each core that takes from it. The loops of one
//! core take turns, so executors share the CPU evenly however many guests each has.

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::admission::Admission;
use super::job::Job;
use super::metrics::ExecutorMetrics;
use super::pace::Pace;
use crate::queue::ending::Ending;
use crate::sandbox::Sandbox;
use crate::sandbox::budget::{Budget, Share};

/// How long a loop keeps its thread before other executors get a turn. It is what one busy executor adds to the lateness
/// of another, and some 70 of the quickest tasks fit in it.
const TURN: Duration = Duration::from_micros(500);
/// With this many of a loop's guests waiting for the CPU, each gets a quarter of a core at best. Starting more would
/// only run down all their deadlines.
const CPU_BACKLOG: usize = 4;
/// Those guests may never end, so the loop still starts others: after this part of their timeout for each guest that
/// waits. The pauses for n guests add up to a timeout at n = 23, so no more than that share a core.
const PAUSE_PER_GUEST: u32 = 256;
/// How many at-most-once tasks a loop marks in one call. A daemon that dies loses at most these without starting them.
const MARKED_AT_ONCE: usize = 4;
/// A loop that waits for a database connection mostly gets one from a guest of its own that ends. For one from elsewhere
/// it looks again after a quarter of the time that it has waited, within these bounds.
const LOOK_FOR_CONNECTION: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(20));

/// What all of a daemon's queues share.
pub struct Runners {
    sandbox: Arc<Sandbox>,
    pub(super) budget: Arc<Budget>,
    threads: Vec<Handle>,
    by_executor: Mutex<HashMap<Arc<str>, Arc<Runner>>>,
    /// Notified when a claim that found no room may find some.
    pub(super) room_made: Notify,
    /// Cancelled when a loop has panicked. Its tasks will never end, so the daemon must, and let their leases lapse.
    pub panicked: CancellationToken,
}

/// One executor's part.
pub(super) struct Runner {
    pub share: Arc<Share>,
    pub pace: Pace,
    pub metrics: ExecutorMetrics,
    run_queue: Mutex<VecDeque<Job>>,
    pushed: Notify,
    /// The jobs in the run queue, and those on their way there.
    queued: AtomicUsize,
    threads: usize,
}

impl Runners {
    /// Starts a thread for each core, on which guests run and nothing else does. Each has a runtime of its own, so that
    /// an attempt, its memory and its connections stay on one core.
    pub fn new(sandbox: Arc<Sandbox>, budget: Arc<Budget>) -> std::io::Result<Arc<Self>> {
        let start = |_| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new()
                .name("guest".into())
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        let threads = (0..std::thread::available_parallelism()?.get()).map(start).collect::<std::io::Result<_>>()?;
        let (by_executor, room_made, panicked) = Default::default();
        Ok(Arc::new(Self { sandbox, budget, threads, by_executor, room_made, panicked }))
    }

    pub(super) fn of(self: &Arc<Self>, executor: &Arc<str>) -> Arc<Runner> {
        let start = || {
            let runner = Arc::new(Runner {
                share: self.budget.share(),
                pace: Pace::new(self.threads.len()),
                metrics: ExecutorMetrics::new(executor),
                run_queue: Mutex::default(),
                pushed: Notify::new(),
                queued: AtomicUsize::new(0),
                threads: self.threads.len(),
            });
            for thread in &self.threads {
                let (runners, runner) = (self.clone(), runner.clone());
                self.spawn_on(thread, async move { Loop::new(&runners, &runner).run().await });
            }
            runner
        };
        self.by_executor.lock().unwrap().entry(executor.clone()).or_insert_with(start).clone()
    }

    /// For any future that owns jobs.
    pub(super) fn spawn_on(&self, thread: &Handle, future: impl Future<Output = ()> + Send + 'static) {
        let panicked = self.panicked.clone();
        thread.spawn(AssertUnwindSafe(future).catch_unwind().map(move |ended| ended.map_err(|_| panicked.cancel())));
    }
}

impl Runner {
    /// How many of `most` tasks to claim now. Under load it is none until half a run queue would fit.
    pub fn appetite(&self, most: usize) -> usize {
        let ahead = self.pace.ahead();
        let free = ahead.saturating_sub(self.queued.load(Relaxed));
        if free >= most.min(ahead / 2) { most.min(free) } else { 0 }
    }

    /// Whether enough jobs wait that more endings will follow at once.
    pub fn has_followers(&self) -> bool {
        self.queued.load(Relaxed) >= self.threads
    }

    pub fn push(&self, jobs: Vec<Job>) {
        let wanted = jobs.len().min(self.threads);
        self.queued.fetch_add(jobs.len(), Relaxed);
        self.run_queue.lock().unwrap().extend(jobs);
        (0..wanted).for_each(|_| self.pushed.notify_one());
    }

    /// Pushes what `admitted` gives. Meanwhile its `count` jobs are counted as queued, so that no more are claimed.
    pub fn push_later<F>(self: Arc<Self>, count: usize, admitted: F) -> impl Future<Output = ()>
    where
        F: Future<Output = Vec<Job>>,
    {
        self.queued.fetch_add(count, Relaxed);
        admitted.map(move |jobs| {
            self.push(jobs);
            self.queued.fetch_sub(count, Relaxed);
        })
    }

    /// Ends each queued job for which `ending`, given its position, has one.
    pub fn take_back(&self, mut ending: impl FnMut(usize, &Job) -> Option<Ending>) {
        let mut run_queue = self.run_queue.lock().unwrap();
        for job in std::mem::take(&mut *run_queue) {
            match ending(run_queue.len(), &job) {
                Some(ending) => {
                    self.queued.fetch_sub(1, Relaxed);
                    job.end_unstarted(ending);
                }
                None => run_queue.push_back(job),
            }
        }
    }

    fn pop_if(&self, is_wanted: impl FnOnce(&mut Job) -> bool) -> Option<Job> {
        let job = self.run_queue.lock().unwrap().pop_front_if(is_wanted)?;
        self.queued.fetch_sub(1, Relaxed);
        Some(job)
    }
}

/// One executor's guests on one thread.
struct Loop<'a> {
    runners: &'a Runners,
    runner: &'a Runner,
    running: FuturesUnordered<BoxFuture<'a, ()>>,
    /// The guests that have used up a turn and want another.
    waiting_for_cpu: Arc<AtomicUsize>,
    /// With a backlog of those, no job starts before this.
    next_start: Instant,
    /// The call that marks at-most-once jobs, and then the jobs that it has marked.
    marking: Option<BoxFuture<'static, Vec<Job>>>,
    marked: VecDeque<Job>,
    /// Since when the first job in the run queue has waited for a connection.
    blocked_since: Option<Instant>,
}

impl<'a> Loop<'a> {
    fn new(runners: &'a Runners, runner: &'a Runner) -> Self {
        let (running, waiting_for_cpu, marking, marked, blocked_since) = Default::default();
        Self { runners, runner, running, waiting_for_cpu, next_start: Instant::now(), marking, marked, blocked_since }
    }

    async fn run(mut self) {
        loop {
            let began = Instant::now();
            while matches!(self.running.next().now_or_never(), Some(Some(()))) && began.elapsed() < TURN {}
            let started = self.start_jobs();
            self.runner.pace.note_turn(started, began.elapsed());
            if started > 0 && self.runner.queued.load(Relaxed) <= self.runner.pace.ahead() / 2 {
                self.runners.room_made.notify_waiters();
            }

            if !self.has_work() {
                self.wait().await;
                if self.running.is_empty() {
                    continue;
                }
            }
            tokio::task::yield_now().await;
            // The new guests' requests have now been sent. A server that waits for this core should answer them before
            // more start, or hundreds of instances pile up and leave the cache, which makes each a third dearer.
            if started > 0 && !self.running.is_empty() && self.runner.queued.load(Relaxed) > 0 {
                std::thread::yield_now();
                tokio::task::yield_now().await;
            }
        }
    }

    /// Starts jobs for one turn, and returns how many.
    fn start_jobs(&mut self) -> u32 {
        let began = Instant::now();
        let (mut now, mut started) = (began, 0);
        while now - began < TURN
            && let Some(job) = self.next_job(now)
        {
            // The clock is read again for each job, as its expiry and its rate go by the moment that its guest starts.
            now = Instant::now();
            match job.refusal(now) {
                Some(ending) => job.end_unstarted(ending),
                None => {
                    self.start(job, now);
                    started += 1;
                }
            }
        }
        started
    }

    fn next_job(&mut self, now: Instant) -> Option<Job> {
        if let Some(marking) = &mut self.marking {
            self.marked = marking.now_or_never()?.into();
            self.marking = None;
        }
        if let Some(job) = self.marked.pop_front() {
            return Some(job);
        } else if self.waiting_for_cpu.load(Relaxed) >= CPU_BACKLOG && now < self.next_start {
            return None;
        }
        let blocked_since = self.blocked_since.take();
        let job = self.runner.pop_if(|job| {
            self.blocked_since = (!job.connect()).then(|| blocked_since.unwrap_or(now));
            self.blocked_since.is_none()
        })?;
        if !Admission::needs_mark(&job) || job.refusal(now).is_some() {
            return Some(job);
        }
        let worker = job.lease.worker.clone();
        let goes_along = |other: &mut Job| {
            Admission::needs_mark(other) && Arc::ptr_eq(&other.lease.worker, &worker) && other.connect()
        };
        let others = std::iter::from_fn(|| self.runner.pop_if(goes_along));
        let jobs = std::iter::once(job).chain(others).take(MARKED_AT_ONCE).collect();
        self.marking = Some(async move { worker.admission.mark(jobs).await }.boxed());
        None
    }

    fn start(&mut self, job: Job, now: Instant) {
        let (lease, backlog) = (job.lease.clone(), self.waiting_for_cpu.load(Relaxed));
        let mut attempt = job.run(&self.runners.sandbox, now, self.waiting_for_cpu.clone()).boxed();
        // Most attempts end within their first poll, and so use the same warm instance slot in turn.
        if attempt.as_mut().now_or_never().is_none() {
            self.running.push(attempt);
        }
        lease.unstarted.fetch_sub(1, SeqCst);
        if self.waiting_for_cpu.load(Relaxed) > backlog {
            self.next_start = Instant::now() + lease.plugin.policy.timeout / PAUSE_PER_GUEST * backlog as u32;
        }
    }

    fn has_work(&self) -> bool {
        self.waiting_for_cpu.load(Relaxed) > 0
            || !self.marked.is_empty()
            || (self.marking.is_none()
                && self.blocked_since.is_none()
                && !self.runner.run_queue.lock().unwrap().is_empty())
    }

    /// A wait for a connection counts as work, so that no more is claimed ahead than the pool can take.
    async fn wait(&mut self) {
        let Some(since) = self.blocked_since else { return self.wait_for_work().await };
        let (began, (least, most)) = (Instant::now(), LOOK_FOR_CONNECTION);
        _ = tokio::time::timeout(((began - since) / 4).clamp(least, most), self.wait_for_work()).await;
        self.runner.pace.note_turn(0, began.elapsed());
    }

    async fn wait_for_work(&mut self) {
        let mut pushed = std::pin::pin!(self.runner.pushed.notified());
        std::future::poll_fn(|cx| {
            let has_ended = matches!(self.running.poll_next_unpin(cx), Poll::Ready(Some(())));
            if has_ended || self.waiting_for_cpu.load(Relaxed) > 0 {
                return Poll::Ready(());
            }
            let Some(marking) = &mut self.marking else { return pushed.as_mut().poll(cx) };
            self.marked = std::task::ready!(marking.as_mut().poll(cx)).into();
            self.marking = None;
            Poll::Ready(())
        })
        .await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_in_a_future_that_owns_jobs_tells_the_daemon_to_end() {
        let runners = Runners::new(Sandbox::new(1, None).unwrap().into(), Budget::new(1, 1 << 20)).unwrap();
        runners.spawn_on(&runners.threads[0], async { panic!("a bug") });
        tokio::time::timeout(Duration::from_secs(60), runners.panicked.cancelled()).await.unwrap();
    }
}
