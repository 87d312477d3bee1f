//! The thread that makes busy guests give up the CPU. It sleeps while no guest runs.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

const TICK: Duration = Duration::from_millis(1);
/// Ticks with no guest before the thread sleeps: long enough that a steady trickle of tasks need not wake it.
const LINGER_TICKS: u32 = 20;

thread_local! {
    static TURN_BEGAN: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Ticker {
    ticks: AtomicU64,
    guests_on_cpu: AtomicUsize,
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Ticker {
    pub fn start(engine: &wasmtime::Engine) -> std::io::Result<Arc<Self>> {
        let ticker = Arc::new(Self::default());
        let (shared, engine) = (ticker.clone(), engine.weak());
        let thread = std::thread::Builder::new().name("ticker".into()).spawn(move || {
            let mut idle_ticks = 0;
            while let Some(()) = engine.upgrade().map(|engine| engine.increment_epoch()) {
                idle_ticks = if shared.guests_on_cpu.load(SeqCst) == 0 { idle_ticks + 1 } else { 0 };
                if idle_ticks > LINGER_TICKS {
                    shared.sleep_until_needed();
                    idle_ticks = 0;
                }
                std::thread::sleep(TICK);
                shared.ticks.fetch_add(1, SeqCst);
            }
        })?;
        ticker.thread.get_or_init(|| thread.thread().clone());
        Ok(ticker)
    }

    fn sleep_until_needed(&self) {
        self.asleep.store(true, SeqCst);
        if self.guests_on_cpu.load(SeqCst) == 0 {
            std::thread::park();
        }
        self.asleep.store(false, SeqCst);
    }

    /// Guest code may run only inside this.
    pub fn turn<T>(&self, run: impl FnOnce() -> T) -> T {
        self.guests_on_cpu.fetch_add(1, SeqCst);
        if self.asleep.load(SeqCst)
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
        TURN_BEGAN.set(self.ticks.load(SeqCst));
        let result = run();
        self.guests_on_cpu.fetch_sub(1, SeqCst);
        result
    }

    /// The first tick may come at once, so a turn lasts until the second.
    pub fn turn_is_over(&self) -> bool {
        self.ticks.load(SeqCst) >= TURN_BEGAN.get() + 2
    }
}
