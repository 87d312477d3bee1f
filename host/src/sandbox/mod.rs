//! The only user of wasmtime: compiling components, and running one attempt within its limits and grants.

pub mod budget;
mod cache;
mod connections;
mod declared;
pub mod descriptors;
mod effects;
mod engine;
mod guest;
mod http;
mod limiter;
pub mod origins;
pub mod outcome;
mod output;
mod program;
mod run;
pub mod secrets;
mod sql;
pub mod stop;
mod ticker;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use wasmtime::component::Linker;

use crate::database::Database;

pub use cache::private_dir;
pub use effects::{NoState, StateRead, StateReader};
pub use program::{MAX_COMPONENT_BYTES, Program};
pub use run::{Context, IdleInstances, REASON_BYTES, Report};

mod bindings {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "executor",
        imports: { "ondue:executor/state.get": async, "ondue:executor/sql.execute": async | trappable },
        exports: { default: async },
    });
}

/// What a manifest allows a guest.
#[derive(Debug)]
pub struct Policy {
    pub timeout: Duration,
    pub memory: usize,
    pub max_attempts: u32,
    /// How many tasks one instance may serve in turn.
    pub reuse: u32,
    pub config: BTreeMap<String, String>,
    pub secrets: secrets::Secrets,
    pub allow_http: Vec<origins::Origin>,
    pub allow_schedule: Vec<String>,
    pub allow_publish: Vec<String>,
    pub databases: Vec<Arc<Database>>,
}

pub struct Sandbox {
    engines: engine::Engines,
    linker: Linker<guest::Guest>,
    ticker: Arc<ticker::Ticker>,
    sends_http: bool,
    /// Keeps all of an attempt's output for its report, not just the end.
    keeps_output: bool,
}

impl Sandbox {
    /// For at most `slots` attempts at once. Compiled code is kept under `cache_dir`, if that can be made private.
    pub fn new(slots: usize, cache_dir: Option<&Path>) -> anyhow::Result<Self> {
        let engines = engine::Engines::new(slots + run::MOST_IDLE_INSTANCES, cache_dir.and_then(cache::open))?;
        let mut linker = Linker::new(&engines.running);
        // All of WASI links, since toolchains import it whether or not it is used. The context grants nothing.
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
        bindings::Executor::add_to_linker::<_, wasmtime::component::HasSelf<_>>(&mut linker, |guest| guest)?;
        let ticker = ticker::Ticker::start(&engines.running)?;
        Ok(Self { engines, linker, ticker, sends_http: true, keeps_output: false })
    }

    /// For a person who is trying a plugin out.
    pub fn rehearse(&mut self, send_http: bool) {
        self.keeps_output = true;
        self.sends_http = send_http;
    }
}
