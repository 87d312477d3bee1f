//! Running one attempt: an instance, a deadline, turns on the CPU, and what came of it.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use wasmtime::{Store, UpdateDeadline};

use super::bindings::Executor;
use super::bindings::exports::ondue::executor::handler;
use super::budget::{Budget, Charge};
use super::effects::{Ledger, StateReader};
use super::guest::{Current, Guest, MOST_HANDLES};
use super::limiter::Limiter;
use super::output::Output;
use super::stop::Stop;
use super::{Policy, Program, Sandbox, http};
use crate::database::Transactions;
use crate::task::attempt::{Attempt, End, Outcome};
use crate::task::effects::Effects;
use crate::task::time::{LONGEST, millis};

/// What one call across the boundary may copy out of a guest: enough to tell a result that is too large from
/// one that is absurd.
const HOST_CALL_BYTES: usize = 8 << 20;
/// What is kept of the reason why an attempt failed.
pub const REASON_BYTES: usize = 2048;
/// Instances that wait to be reused, in the whole process. The pool has this many beside the slots.
pub const MOST_IDLE_INSTANCES: usize = 256;
static IDLE_INSTANCES: AtomicUsize = AtomicUsize::new(0);

/// What an attempt needs from its daemon.
pub struct Context {
    pub stop: Arc<Stop>,
    pub charge: Charge,
    pub state: Arc<dyn StateReader>,
    pub transactions: Transactions,
    /// Counts the caller's guests that have used up a turn and want another.
    pub waiting_for_cpu: Arc<AtomicUsize>,
    pub now_ms: u64,
}

impl Context {
    /// For a run outside any daemon's budget, which nothing else can stop.
    pub fn alone(state: Arc<dyn StateReader>, now_ms: u64) -> Self {
        let charge = Budget::new(1, usize::MAX / 4).share().occupy_slot();
        let (stop, transactions, waiting_for_cpu) = Default::default();
        Self { stop, charge, state, transactions, waiting_for_cpu, now_ms }
    }
}

pub struct Report {
    pub end: End,
    /// Empty unless the guest returned done.
    pub effects: Effects,
    /// They are still open, and the caller must end them.
    pub transactions: Transactions,
    /// The last lines of output.
    pub logs: Vec<String>,
    pub memory: usize,
}

impl Report {
    pub fn of(end: End) -> Self {
        Self { end, effects: Effects::default(), transactions: Transactions::default(), logs: Vec::new(), memory: 0 }
    }
}

/// A plugin's instances between tasks, where its manifest asks for reuse. They go when the plugin does.
#[derive(Default)]
pub struct IdleInstances(Mutex<Vec<(Instance, Counted<&'static AtomicUsize>)>>);

struct Instance {
    store: Store<Guest>,
    executor: Option<Executor>,
    tasks_served: u32,
}

/// Adds one to a counter while it lives.
struct Counted<C: std::ops::Deref<Target = AtomicUsize>>(C);

impl<C: std::ops::Deref<Target = AtomicUsize>> Counted<C> {
    fn new(counter: C) -> Self {
        counter.fetch_add(1, Relaxed);
        Self(counter)
    }
}

impl<C: std::ops::Deref<Target = AtomicUsize>> Drop for Counted<C> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Sandbox {
    pub async fn run(
        &self,
        program: &Program,
        policy: &Arc<Policy>,
        idle: &IdleInstances,
        mut attempt: Attempt,
        context: Context,
    ) -> Report {
        let deadline = Instant::now() + policy.timeout;
        let (param, stop) = (std::mem::take(&mut attempt.param), context.stop.clone());
        let mut instance = self.instance(policy, idle, attempt, param.len(), context);

        let returned = {
            let (mut call, mut timer) = (pin!(instance.call(program, &param)), None);
            // Epochs bring a spinning guest back here, and the timer one that is blocked in a host call.
            std::future::poll_fn(|cx| {
                if stop.reason().is_some() {
                    return Poll::Ready(None);
                } else if let Poll::Ready(returned) = self.ticker.turn(|| call.as_mut().poll(cx)) {
                    return Poll::Ready(Some(returned));
                }
                stop.wake_on_request(cx.waker());
                let Some(deadline) = stop.excused().map(|excused| (deadline + excused).into()) else {
                    return Poll::Pending;
                };
                let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
                if timer.deadline() != deadline {
                    timer.as_mut().reset(deadline);
                }
                if deadline <= Instant::now().into() {
                    Poll::Ready(None)
                } else {
                    timer.as_mut().poll(cx).map(|()| None)
                }
            })
            .await
        };

        let started = instance.executor.is_some();
        let guest = instance.store.data_mut();
        let mut output = guest.output.lock().unwrap();
        output.flush();
        let reason = |text: String| {
            let text = output
                .refusal
                .iter()
                .filter(|refusal| !text.contains(*refusal))
                .fold(text.clone(), |text, refusal| format!("{text} ({refusal})"));
            policy.secrets.redact(text.as_bytes(), REASON_BYTES)
        };
        let end = match (returned, stop.reason()) {
            (Some(Ok(outcome)), _) => End::Returned(checked(outcome, reason)),
            (_, Some(interruption)) => End::Interrupted(interruption),
            (None, None) => End::TimedOut(policy.timeout),
            (Some(Err(error)), None) if !started && host_is_short(&error) => End::NoInstance,
            (Some(Err(error)), None) => End::Trapped(reason(describe(&error, started, &output.last_words()))),
        };
        let logs = output.take_kept();
        drop(output);

        let effects = std::mem::take(&mut guest.current.ledger.effects);
        let effects = if matches!(end, End::Returned(Outcome::Done(_))) { effects } else { Effects::default() };
        let transactions = std::mem::take(&mut guest.current.transactions);
        let memory = guest.current.limiter.bytes;
        guest.current.limiter.charge.share().note_peak(memory + guest.current.limiter.host_bytes);
        if matches!(end, End::Returned(_)) && instance.tasks_served < policy.reuse {
            idle.put(instance);
        }
        Report { end, effects, transactions, logs, memory }
    }

    /// Every store is made here.
    fn instance(
        &self,
        policy: &Arc<Policy>,
        idle: &IdleInstances,
        attempt: Attempt,
        param_bytes: usize,
        context: Context,
    ) -> Instance {
        let input_bytes = param_bytes + attempt.message.as_ref().map_or(0, String::len);
        let reused = (policy.reuse > 1).then(|| idle.0.lock().unwrap().pop()).flatten().map(|(instance, _)| instance);
        let fresh_output = Output::new(policy, &attempt, self.keeps_output);
        let output = match &reused {
            Some(instance) => {
                *instance.store.data().output.lock().unwrap() = fresh_output;
                instance.store.data().output.clone()
            }
            None => Arc::new(Mutex::new(fresh_output)),
        };
        let current = Current {
            http: http::Outbound {
                // An empty id is a check of the manifest.
                may_send: self.sends_http && !attempt.id.is_empty(),
                policy: policy.clone(),
                output: output.clone(),
                stop: context.stop.clone(),
                traceparent: attempt.traceparent.clone(),
                open: OnceLock::new(),
            },
            attempt,
            deadline_ms: context.now_ms + millis(policy.timeout),
            limiter: Limiter {
                bytes: 0,
                host_bytes: 0,
                manifest_limit: policy.memory,
                charge: context.charge,
                stop: context.stop,
            },
            ledger: Ledger::new(context.state),
            transactions: context.transactions,
            waiting_for_cpu: context.waiting_for_cpu,
            input_bytes,
        };
        if let Some(mut instance) = reused {
            let guest = instance.store.data_mut();
            guest.current.limiter.bytes = std::mem::replace(&mut guest.current, current).limiter.bytes;
            return instance;
        }

        let mut store = Store::new(self.linker.engine(), Guest::new(policy.clone(), output, current));
        store.limiter(|guest| &mut guest.current.limiter);
        store.set_hostcall_fuel(HOST_CALL_BYTES);
        store.set_max_component_handles(4 * MOST_HANDLES);
        store.set_epoch_deadline(1);
        let ticker = self.ticker.clone();
        store.epoch_deadline_callback(move |store| {
            if !ticker.turn_is_over() {
                return Ok(UpdateDeadline::Continue(1));
            }
            let waiting = Counted::new(store.data().current.waiting_for_cpu.clone());
            Ok(UpdateDeadline::YieldCustom(1, Box::pin(async move { yield_once(waiting).await })))
        });
        Instance { store, executor: None, tasks_served: 0 }
    }
}

/// Not tokio's yield, which would let one poll of many attempts give each of them a turn.
async fn yield_once(_waiting: Counted<Arc<AtomicUsize>>) {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Instance {
    async fn call(&mut self, program: &Program, param: &str) -> wasmtime::Result<handler::Outcome> {
        self.store.data_mut().charge_host_memory();
        let executor = match &self.executor {
            Some(executor) => executor,
            None => self.executor.insert(program.linked.instantiate_async(&mut self.store).await?),
        };
        self.tasks_served += 1;
        executor.ondue_executor_handler().call_run(&mut self.store, param).await
    }
}

impl IdleInstances {
    fn put(&self, mut instance: Instance) {
        let counted = Counted::new(&IDLE_INSTANCES);
        let is_fit = instance.store.data_mut().is_fit_for_reuse();
        let limiter = &mut instance.store.data_mut().current.limiter;
        if is_fit
            && IDLE_INSTANCES.load(Relaxed) <= MOST_IDLE_INSTANCES
            && let Some(parked) = limiter.charge.share().park(limiter.bytes)
        {
            limiter.charge = parked;
            self.0.lock().unwrap().push((instance, counted));
        }
    }
}

fn checked(outcome: handler::Outcome, reason: impl Fn(String) -> String) -> Outcome {
    let delay = |ms| Duration::from_millis(ms).min(LONGEST);
    match outcome {
        handler::Outcome::Done(None) => Outcome::Done(None),
        handler::Outcome::Done(Some(result)) => match crate::task::json("result", result) {
            Ok(result) => Outcome::Done(Some(Box::<str>::from(result).into())),
            Err(error) => Outcome::Fail(error.0),
        },
        handler::Outcome::Retry(retry) => {
            Outcome::Retry { reason: reason(retry.reason), after: retry.after_ms.map(delay) }
        }
        handler::Outcome::Snooze(ms) => Outcome::Snooze(delay(ms)),
        handler::Outcome::Fail(text) => Outcome::Fail(reason(text)),
    }
}

/// A full pool, address space or table of files is back-pressure, and no fault of the task.
fn host_is_short(error: &wasmtime::Error) -> bool {
    let cause = error.root_cause().to_string();
    error.is::<wasmtime::PoolConcurrencyLimitError>()
        || ["Cannot allocate memory", "Too many open files"].iter().any(|shortage| cause.contains(shortage))
}

fn describe(error: &wasmtime::Error, started: bool, last_words: &str) -> String {
    let cause = error.root_cause().to_string();
    let cause = if error.is::<wasmtime::component::ResourceTableError>() {
        format!("handle limit of {MOST_HANDLES} exceeded ({cause})")
    } else if cause.contains("fuel") || cause.contains("too much data") {
        format!("one call passed the host more than the limit of 8 MiB ({cause})")
    } else {
        cause
    };
    let stage = if started { "" } else { "failed to start: " };
    if last_words.is_empty() { format!("{stage}{cause}") } else { format!("{stage}{last_words} ({cause})") }
}
