//! The engine and its pool of instances.

use wasmtime::component::Component;
use wasmtime::{Cache, Config, Enabled, Engine, InstanceAllocationStrategy, PoolingAllocationConfig};

/// What one component may hold. Python's have the most: a few dozen core instances, and a table of some 20,000.
pub const MEMORIES: u32 = 2;
pub const TABLES: u32 = 8;
pub const CORE_INSTANCES: u32 = 128;
pub const TABLE_ELEMENTS: usize = 65_536;

/// Resetting this much in place is cheaper than giving it back and faulting it in again.
const KEEP_RESIDENT: usize = 2 << 20;
/// Bounds what idle slots keep resident.
const WARM_SLOTS: u32 = 64;

/// The engine that runs every guest, and the settings that code for it must be compiled with.
pub struct Engines {
    pub running: Engine,
    compiling: Config,
}

impl Engines {
    pub fn new(instances: usize, cache: Option<Cache>) -> anyhow::Result<Self> {
        let mut config = Config::new();
        config.epoch_interruption(true).async_stack_size(1 << 20);
        // These serve only backtraces and debuggers, and are a large part of compiled code.
        config.generate_address_map(false).native_unwind_info(false);

        let pool = InstanceAllocationStrategy::Pooling(pool(instances.try_into()?));
        let running = Engine::new(config.clone().allocation_strategy(pool)).or_else(|error| {
            // Each pooled memory reserves 4 GiB of address space, which small ARM hosts and `ulimit -v` refuse.
            tracing::warn!(
                "cannot reserve the instance pool ({}), so tasks will start more slowly",
                error.root_cause()
            );
            config.memory_reservation(0).memory_reservation_for_growth(2 << 20).memory_guard_size(64 << 10);
            Engine::new(&config)
        })?;
        config.cache(cache);
        Ok(Self { running, compiling: config })
    }

    /// Each compilation has its own threads, so that a small plugin never waits behind a large one, and its own
    /// engine, since an engine keeps its compiler's buffers.
    pub fn compile(&self, bytes: &[u8]) -> wasmtime::Result<Component> {
        let threads = rayon::ThreadPoolBuilder::new().start_handler(|_| give_way_to_tasks()).build()?;
        let code = threads.install(|| Component::from_binary(&Engine::new(&self.compiling)?, bytes)?.serialize())?;
        // SAFETY: wasmtime has just made these bytes.
        unsafe { Component::deserialize(&self.running, code) }
    }
}

/// Linux keeps a priority for each thread; elsewhere this would slow the whole process.
fn give_way_to_tasks() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
}

fn pool(instances: u32) -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(instances)
        .total_stacks(instances)
        .max_memories_per_component(MEMORIES)
        .max_memories_per_module(MEMORIES)
        .total_memories(instances * MEMORIES)
        .max_tables_per_component(TABLES)
        .max_tables_per_module(TABLES)
        .total_tables(instances * TABLES)
        .table_elements(TABLE_ELEMENTS)
        .max_core_instances_per_component(CORE_INSTANCES)
        .total_core_instances(instances * CORE_INSTANCES)
        .max_component_instance_size(8 << 20)
        .max_core_instance_size(4 << 20)
        .linear_memory_keep_resident(KEEP_RESIDENT)
        .table_keep_resident(KEEP_RESIDENT)
        .max_unused_warm_slots(WARM_SLOTS)
        .pagemap_scan(Enabled::Auto);
    pool
}
