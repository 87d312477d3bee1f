//! What a store holds: the host's side of one instance, and of the attempt that it is making.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use wasmtime::component::ResourceTable;
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::bindings::ondue::executor::{config, log, task};
use super::effects::Ledger;
use super::limiter::Limiter;
use super::output::{Output, Pipe, Stream};
use super::{Policy, http};
use crate::database::Transactions;
use crate::task::attempt::Attempt;

/// Host objects that a guest holds at once: streams, pollables, headers and bodies.
pub const MOST_HANDLES: usize = 1024;
/// With `MOST_HANDLES`, this bounds the memory in headers.
const HEADER_BYTES: usize = 32 << 10;
const RANDOM_BYTES: u64 = 1 << 20;

pub struct Guest {
    pub policy: Arc<Policy>,
    pub output: Arc<Mutex<Output>>,
    /// Made at the first call into WASI, which most attempts never make.
    wasi: Option<Box<WasiCtx>>,
    http_settings: WasiHttpCtx,
    table: ResourceTable,
    http_calls: u32,
    /// The most that the headers and bodies in `table` could hold when they were last counted.
    handle_bytes: usize,
    pub current: Current,
}

/// The part that is new for each attempt, also when the instance is reused.
pub struct Current {
    pub attempt: Attempt,
    pub deadline_ms: u64,
    pub limiter: Limiter,
    pub ledger: Ledger,
    pub transactions: Transactions,
    pub http: http::Outbound,
    pub waiting_for_cpu: Arc<AtomicUsize>,
    pub input_bytes: usize,
}

impl Guest {
    pub fn new(policy: Arc<Policy>, output: Arc<Mutex<Output>>, current: Current) -> Self {
        let mut table = ResourceTable::new();
        table.set_max_capacity(MOST_HANDLES);
        let mut http_settings = WasiHttpCtx::new();
        http_settings.set_field_size_limit(HEADER_BYTES);
        Self { policy, output, wasi: None, http_settings, table, http_calls: 0, handle_bytes: 0, current }
    }

    /// If that overspends the budget, a guest is told to stop, and finds out at its next turn.
    pub fn charge_host_memory(&mut self) {
        let Current { limiter, ledger, input_bytes, .. } = &mut self.current;
        limiter.host_bytes = *input_bytes + ledger.bytes() + self.handle_bytes;
        _ = limiter.grow(0);
    }

    /// A request that is still open ends only with its store. And some runtimes keep handles after each request,
    /// which must not add up to the limit in a later task.
    pub fn is_fit_for_reuse(&mut self) -> bool {
        self.current.http.open_requests() == 0 && self.table.iter_mut().count() < MOST_HANDLES / 4
    }
}

impl WasiView for Guest {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        // Clocks and random numbers, and no files, variables or sockets.
        let ctx = self.wasi.get_or_insert_with(|| {
            let mut wasi = WasiCtx::builder();
            wasi.stdout(Pipe(self.output.clone(), Stream::Stdout)).stderr(Pipe(self.output.clone(), Stream::Stderr));
            wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false).max_random_size(RANDOM_BYTES);
            Box::new(wasi.build())
        });
        WasiCtxView { ctx, table: &mut self.table }
    }
}

impl WasiHttpView for Guest {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        // Counting takes a walk through the table, so it is done now and then.
        self.http_calls = self.http_calls.wrapping_add(1);
        if self.http_calls.is_multiple_of(64) {
            self.handle_bytes = self.table.iter_mut().count() * HEADER_BYTES;
            self.charge_host_memory();
        }
        WasiHttpCtxView { hooks: &mut self.current.http, table: &mut self.table, ctx: &mut self.http_settings }
    }
}

impl task::Host for Guest {
    fn id(&mut self) -> String {
        self.current.attempt.id.to_string()
    }

    fn queue(&mut self) -> String {
        self.current.attempt.queue.to_string()
    }

    fn executor(&mut self) -> String {
        self.current.attempt.executor.to_string()
    }

    fn group(&mut self) -> Option<String> {
        self.current.attempt.group.clone()
    }

    fn attempt(&mut self) -> u32 {
        self.current.attempt.number
    }

    fn max_attempts(&mut self) -> u32 {
        self.policy.max_attempts
    }

    fn first_due_ms(&mut self) -> u64 {
        self.current.attempt.first_due_ms
    }

    fn deadline_ms(&mut self) -> u64 {
        self.current.deadline_ms + self.current.limiter.stop.excused().map_or(0, crate::task::time::millis)
    }

    fn idempotency_key(&mut self) -> String {
        self.current.attempt.key.to_string()
    }

    fn message(&mut self) -> Option<String> {
        self.current.attempt.message.clone()
    }
}

impl log::Host for Guest {
    fn write(&mut self, level: log::Level, message: String) {
        self.output.lock().unwrap().log(level, message.as_bytes());
    }
}

impl config::Host for Guest {
    fn get(&mut self, name: String) -> Option<String> {
        self.policy.config.get(&name).cloned()
    }

    fn secret(&mut self, name: String) -> Option<String> {
        self.policy.secrets.get(&name).map(str::to_owned)
    }

    fn has_secret(&mut self, name: String) -> bool {
        self.policy.secrets.has(&name)
    }
}
