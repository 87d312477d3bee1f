//! The commands for writing plugins: `new`, `build`, `try` and `check`.

pub mod build;
pub mod check;
pub mod new;
pub mod trial;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::settings::{Directories, File};
use crate::registry::Plugin;
use crate::sandbox::Sandbox;

/// Shares the daemon's cache, so what is compiled here loads at once there.
fn sandbox(directories: &Directories, file: &File) -> anyhow::Result<Sandbox> {
    Sandbox::new(1, directories.cache(file).as_deref())
}

/// `plugin` is an executor's name, or the path of a component or a manifest.
fn load(plugin: &str, directories: &Directories, file: &File, sandbox: &Sandbox) -> anyhow::Result<Plugin> {
    let path = Path::new(plugin);
    let (dir, executor): (PathBuf, _) = match path.extension().and_then(|extension| extension.to_str()) {
        Some("wasm" | "toml") => {
            (path.parent().unwrap_or(path).into(), path.file_stem().and_then(|stem| stem.to_str()).context("no name")?)
        }
        _ => (directories.plugins(file), plugin),
    };
    ensure!(executor == plugin || path.exists(), "there is no {plugin}");
    ensure!(
        ["wasm", "toml"].iter().any(|extension| dir.join(format!("{executor}.{extension}")).exists()),
        "there is no {}: run `ondue build`, or give the path of a .wasm file",
        dir.join(format!("{executor}.wasm")).display()
    );
    Plugin::load(&dir, executor, sandbox)
}
