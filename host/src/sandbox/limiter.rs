//! The limit on an instance's memories and tables together.

use std::sync::Arc;

use bytesize::ByteSize;
use wasmtime::{ResourceLimiter, Result, bail};

use super::budget::Charge;
use super::engine::{CORE_INSTANCES, MEMORIES, TABLE_ELEMENTS, TABLES};
use super::stop::Stop;

pub struct Limiter {
    pub bytes: usize,
    /// What the host holds for the guest. It counts against the daemon's budget, not the manifest's limit.
    pub host_bytes: usize,
    pub manifest_limit: usize,
    pub charge: Charge,
    pub stop: Arc<Stop>,
}

impl Limiter {
    /// A trap names the cause, where a refusal would end in whatever the guest's allocator makes of it.
    pub fn grow(&mut self, by: usize) -> Result<bool> {
        let bytes = self.bytes.saturating_add(by);
        if bytes > self.manifest_limit {
            bail!("memory limit of {} exceeded: raise `memory` in the manifest", ByteSize(self.manifest_limit as u64));
        }
        if bytes > self.charge.guest_limit() {
            bail!(
                "memory limit of {} exceeded: it is half of --memory-budget",
                ByteSize(self.charge.guest_limit() as u64)
            );
        }
        self.charge.grow_to((bytes + self.host_bytes).min(self.charge.guest_limit()), &self.stop);
        if self.stop.reason().is_some() {
            bail!("stopped");
        }
        self.bytes = bytes;
        Ok(true)
    }
}

impl ResourceLimiter for Limiter {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.grow(desired - current)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        if desired > TABLE_ELEMENTS {
            bail!("table limit of {TABLE_ELEMENTS} elements exceeded");
        }
        self.grow((desired - current) * size_of::<usize>())
    }

    fn instances(&self) -> usize {
        CORE_INSTANCES as usize
    }

    fn tables(&self) -> usize {
        TABLES as usize
    }

    fn memories(&self) -> usize {
        MEMORIES as usize
    }
}
