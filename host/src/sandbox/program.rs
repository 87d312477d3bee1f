//! Compiling and linking a component, and saying how to mend one that does not fit.

use anyhow::{Context, anyhow, bail, ensure};
use sha2::{Digest, Sha256};

use super::Sandbox;
use super::bindings::ExecutorPre;
use super::declared::Declared;
use super::guest::Guest;

pub const MAX_COMPONENT_BYTES: u64 = 128 << 20;

const MAGIC: &[u8] = b"\0asm";
const CORE_MODULE_VERSION: &[u8] = &[1, 0, 0, 0];
const PAGE_BYTES: u64 = 64 << 10;

/// A component that is ready to instantiate.
pub struct Program {
    pub(super) linked: ExecutorPre<Guest>,
    pub digest: [u8; 32],
    /// The memory that an instance starts with.
    pub initial_memory: usize,
    pub imports: Vec<String>,
    /// The config and secrets that it reads, if it says.
    pub declared: Option<Declared>,
}

impl Program {
    pub fn digest_hex(&self) -> String {
        data_encoding::HEXLOWER.encode(&self.digest)
    }
}

impl Sandbox {
    /// Blocks, for seconds if the component is large and not in the cache.
    pub fn compile(&self, bytes: &[u8]) -> anyhow::Result<Program> {
        match bytes.strip_prefix(MAGIC) {
            None => bail!("it is not WebAssembly: copy the whole .wasm file that the build made"),
            Some(rest) if rest.starts_with(CORE_MODULE_VERSION) => bail!(
                "it is a core module, not a component: build it with `ondue build`, or in Rust with `--target wasm32-wasip2`"
            ),
            Some(_) => {}
        }
        let engine = self.linker.engine();
        let component = self
            .engines
            .compile(bytes)
            .map_err(|error| anyhow!("{error:#}"))
            .context("it is truncated, damaged or too large for the sandbox")?;

        let shape = component.component_type();
        let exports: Vec<&str> = shape.exports(engine).map(|(name, _)| name).collect();
        ensure!(
            exports.iter().any(|name| name.starts_with("ondue:executor/handler@1.")),
            "it does not export ondue:executor/handler@1 (it exports: {}): build it for the world ondue:executor/executor, \
             as `ondue new` sets up",
            if exports.is_empty() { "nothing".into() } else { exports.join(", ") },
        );
        let linked = self.linker.instantiate_pre(&component).map_err(|error| {
            anyhow!("{error:#}: a plugin may import only ondue:executor@1 and WASI 0.2, so remove that import or upgrade ondue")
        })?;
        let linked = ExecutorPre::new(linked).map_err(|error| {
            anyhow!("its handler is not the one in ondue's WIT ({error:#}): generate its bindings again")
        })?;
        let pages = component.resources_required().and_then(|needs| needs.max_initial_memory_size).unwrap_or(0);
        Ok(Program {
            linked,
            declared: Declared::by(bytes),
            digest: Sha256::digest(bytes).into(),
            initial_memory: pages.saturating_mul(PAGE_BYTES).try_into()?,
            imports: shape.imports(engine).map(|(name, _)| name.to_owned()).collect(),
        })
    }
}
