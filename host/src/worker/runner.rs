//! Running claimed tasks. Each executor has its own line and one loop for each core, and the loops take turns, so
//! executors share the CPU evenly however many guests each has.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::lease::Lease;
use super::metrics::ExecutorMetrics;
use super::settler::Ended;
use super::{policy, trace};
use crate::queue::settle::{Commit, Ending};
use crate::sandbox::budget::{Budget, Charge, Share};
use crate::sandbox::{self, Sandbox};
use crate::task::attempt::{Attempt, End};

/// How long a loop keeps its thread before other executors get a turn.
const TURN: Duration = Duration::from_micros(500);
/// How much work is claimed ahead of the CPU: enough to bridge a few calls to a busy Redis, and so little that other
/// daemons are not left idle.
const WORK_AHEAD: Duration = Duration::from_millis(30);
const MOST_AHEAD: usize = 1024;
/// With this many of a loop's guests waiting for the CPU, starting more would only run down all their deadlines.
const CROWD: usize = 4;

pub struct Job {
    pub(super) lease: Arc<Lease>,
    pub(super) index: usize,
    pub(super) attempt: Attempt,
    pub(super) charge: Charge,
}

/// What all of a daemon's queues share.
pub struct Runners {
    sandbox: Arc<Sandbox>,
    budget: Arc<Budget>,
    threads: Vec<Handle>,
    by_executor: Mutex<HashMap<Arc<str>, Arc<Runner>>>,
    pub(super) room_made: Notify,
    closing: AtomicBool,
}

pub struct Runner {
    share: Arc<Share>,
    line: Mutex<VecDeque<Job>>,
    pushed: Notify,
    /// Claimed and not yet started.
    waiting: AtomicUsize,
    /// How many tasks have lately been started, and how long tasks kept a thread. A turn that starts any fades both.
    pace: Mutex<(f64, Duration)>,
    runners: Arc<Runners>,
    metrics: ExecutorMetrics,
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
        Ok(Arc::new(Self {
            sandbox,
            budget,
            threads,
            by_executor: Mutex::default(),
            room_made: Notify::new(),
            closing: false.into(),
        }))
    }

    pub(super) fn slots(&self) -> usize {
        self.budget.slots()
    }

    pub(super) fn of(self: &Arc<Self>, executor: &Arc<str>) -> Arc<Runner> {
        let new = || Runner {
            share: self.budget.share(),
            line: Mutex::default(),
            pushed: Notify::new(),
            waiting: AtomicUsize::new(0),
            pace: Mutex::new((1.0, Duration::from_millis(1))),
            runners: self.clone(),
            metrics: ExecutorMetrics::new(executor),
        };
        let start = || {
            let runner = Arc::new(new());
            self.threads.iter().for_each(|thread| _ = thread.spawn(runner.clone().run()));
            runner
        };
        self.by_executor.lock().unwrap().entry(executor.clone()).or_insert_with(start).clone()
    }

    /// From now on, tasks that have not started are handed back.
    pub fn close(&self) {
        self.closing.store(true, Relaxed);
    }
}

impl Runner {
    fn ahead(&self) -> usize {
        let (started, took) = *self.pace.lock().unwrap();
        let per_thread = (started * WORK_AHEAD.div_duration_f64(took)) as usize;
        (per_thread.clamp(4, MOST_AHEAD) * self.runners.threads.len()).min(MOST_AHEAD)
    }

    /// Room for up to `most` more tasks. Under load it stays empty until a sizeable batch would fit.
    pub(super) fn reserve(&self, most: usize, initial_memory: usize, queues: usize) -> Charge {
        let ahead = self.ahead();
        let free = ahead.saturating_sub(self.waiting.load(Relaxed));
        self.share.reserve(if free >= most.min(ahead / 2) { most.min(free) } else { 0 }, initial_memory, queues)
    }

    /// Counts jobs that will each be pushed or forgotten.
    pub(super) fn expect(&self, jobs: usize) {
        self.waiting.fetch_add(jobs, Relaxed);
    }

    pub(super) fn forget(&self) {
        self.waiting.fetch_sub(1, Relaxed);
    }

    pub(super) fn push(&self, jobs: Vec<Job>) {
        let wanted = jobs.len().min(self.runners.threads.len());
        self.line.lock().unwrap().extend(jobs);
        // The loop that ran last has the warmest cache.
        (0..wanted).for_each(|_| self.pushed.notify_last());
    }

    async fn run(self: Arc<Self>) {
        let waiting_for_cpu = Arc::new(AtomicUsize::new(0));
        let mut running = FuturesUnordered::new();
        let mut crowded_until = Instant::now();
        loop {
            if !running.is_empty() {
                let began = Instant::now();
                while matches!(running.next().now_or_never(), Some(Some(()))) && began.elapsed() < TURN {}
                self.pace.lock().unwrap().1 += began.elapsed();
            }

            let began = Instant::now();
            let (mut now, mut started) = (began, 0);
            while now - began < TURN
                && (waiting_for_cpu.load(Relaxed) < CROWD || now >= crowded_until || self.runners.closing.load(Relaxed))
                && let Some(job) = self.pop()
            {
                let (timeout, crowd) = (job.lease.plugin.policy.timeout, waiting_for_cpu.load(Relaxed));
                // Most attempts end within their first poll, and so use the same warm instance slot in turn.
                let mut attempt = Box::pin(self.attempt(job, now, &waiting_for_cpu));
                if attempt.as_mut().now_or_never().is_none() {
                    running.push(attempt);
                }
                (now, started) = (Instant::now(), started + 1);
                // A crowd may be guests that never end, so others still start: the more slowly, the larger it is.
                if waiting_for_cpu.load(Relaxed) > crowd {
                    crowded_until = now + timeout / 256 * crowd as u32;
                }
            }
            self.note_starts(started, now - began);

            if waiting_for_cpu.load(Relaxed) == 0 && self.line.lock().unwrap().is_empty() {
                let mut pushed = std::pin::pin!(self.pushed.notified());
                std::future::poll_fn(|cx| {
                    let ended = matches!(running.poll_next_unpin(cx), Poll::Ready(Some(())));
                    if ended || waiting_for_cpu.load(Relaxed) > 0 { Poll::Ready(()) } else { pushed.as_mut().poll(cx) }
                })
                .await;
                if running.is_empty() {
                    continue;
                }
            }
            tokio::task::yield_now().await;
            // The new guests' requests have now been sent. A server that waits for this core should answer them before
            // more start, or hundreds of instances pile up and leave the cache, which makes each a third dearer.
            if started > 0 && !running.is_empty() && self.waiting.load(Relaxed) > 0 {
                std::thread::yield_now();
                tokio::task::yield_now().await;
            }
        }
    }

    fn pop(&self) -> Option<Job> {
        let job = self.line.lock().unwrap().pop_front()?;
        self.forget();
        Some(job)
    }

    fn note_starts(&self, started: u32, took: Duration) {
        if started > 0 {
            let mut pace = self.pace.lock().unwrap();
            *pace = (pace.0 * 0.75 + f64::from(started), pace.1 * 3 / 4 + took);
            drop(pace);
            if self.waiting.load(Relaxed) <= self.ahead() / 2 {
                self.runners.room_made.notify_waiters();
            }
        }
    }

    async fn attempt(
        &self,
        Job { lease, index, mut attempt, charge }: Job,
        began: Instant,
        waiting_for_cpu: &Arc<AtomicUsize>,
    ) {
        let Lease { worker, plugin, .. } = &*lease;
        let stop = lease.tasks[index].stop.clone();
        // A task that has taken its marker can no longer be cancelled by its producer, so it should not wait.
        if stop.reason().is_some() || (self.runners.closing.load(Relaxed) && attempt.marker.is_none()) {
            return lease.end_unrun(index, End::NotRun(None));
        }
        let history = policy::History { attempt: attempt.number, conflicts: attempt.conflicts };
        let pass = attempt.marker.as_ref().map(|_| attempt.key);
        let group = attempt.group.clone();
        let now_us = worker.clock.us_at(began);
        let lateness = Duration::from_micros(now_us.saturating_sub(attempt.due_ms * 1000));
        let span = trace::begin(&mut attempt);

        let state = worker.state.clone();
        let context =
            sandbox::Context { stop, charge, state, waiting_for_cpu: waiting_for_cpu.clone(), now_ms: now_us / 1000 };
        let report = plugin.run(&self.runners.sandbox, attempt, context).await;
        self.metrics.attempt(&report.end, lateness, began.elapsed());
        trace::end(span, &report.end);

        let ending = policy::decide(report.end, history, &plugin.retries, rand::random());
        let commit = (!report.effects.is_empty()).then(|| {
            let allow_schedule = plugin.policy.allow_schedule.clone();
            Box::new(Commit { effects: report.effects, allow_schedule, stream_max_len: plugin.stream_max_len })
        });
        let logs = if ending.error.is_some() { report.logs } else { Vec::new() };
        let ending = Ending { commit, logs, group, ..ending };
        let more_coming = self.waiting.load(Relaxed) >= 2;
        lease.end(Ended { lease: lease.clone(), index, history, ending, pass, more_coming });
    }
}
