//! `ondue build`: a language's toolchain, a check, and an atomic move into the plugin directory.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use crate::cli::settings::{Directories, File};
use crate::cli::{Exit, Outcome, print};
use crate::registry::Plugin;
use crate::sandbox::Sandbox;
use crate::task::check_name;
use crate::task::text::printable;
use crate::text_file::{read_text, read_toml};

const WASM_TARGET: &str = "wasm32-wasip2";
const WATCH_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Build {
    /// The project
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Build again on each save
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    directories: Directories,
}

#[derive(Clone, Copy)]
enum Toolchain {
    Cargo,
    Python,
    Node,
}

impl Build {
    pub fn run(self) -> Outcome {
        let dir = self.dir.canonicalize().with_context(|| self.dir.display().to_string())?;
        let file = Some(File::find()?).filter(|file| file.path.is_some()).map_or_else(|| File::find_from(&dir), Ok)?;
        let (plugins, sandbox) =
            (std::path::absolute(self.directories.plugins(&file))?, super::sandbox(&self.directories, &file)?);
        if !self.watch {
            return build(&dir, &plugins, &sandbox).map(|()| Exit::Success);
        }
        let mut built = None;
        loop {
            // Taken before the build, so that a save during it is built too.
            let sources = Some(sources(&dir, &plugins));
            if std::mem::replace(&mut built, sources) != built {
                if let Err(error) = build(&dir, &plugins, &sandbox) {
                    print::note(format_args!("error: {}", printable(&format!("{error:#}"))));
                }
                print::note("Waiting for a save");
            }
            std::thread::sleep(WATCH_EVERY);
        }
    }
}

/// The files that a person edits, and when.
fn sources(dir: &Path, plugins: &Path) -> Vec<(PathBuf, Option<SystemTime>)> {
    let is_made = |name: &str| {
        name.starts_with('.')
            || [".log", ".out"].iter().any(|ending| name.ends_with(ending))
            || ["target", "dist", "node_modules", "__pycache__", "Cargo.lock", "package-lock.json"].contains(&name)
    };
    let entries =
        dir.read_dir().into_iter().flatten().flatten().filter(|entry| !is_made(&entry.file_name().to_string_lossy()));
    let files = entries.filter(|entry| entry.path() != plugins).flat_map(|entry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => sources(&entry.path(), plugins),
        _ => vec![(entry.path(), entry.path().metadata().and_then(|file| file.modified()).ok())],
    });
    let mut files: Vec<_> = files.collect();
    files.sort();
    files
}

fn build(dir: &Path, plugins: &Path, sandbox: &Sandbox) -> anyhow::Result<()> {
    let (toolchain, name) = identify(dir)?;
    check_name("project's name", &name)?;
    std::fs::create_dir_all(plugins).with_context(|| format!("cannot create {}", plugins.display()))?;
    // On the plugin directory's file system, so that the move is one step, and hidden from the daemon.
    let stage = tempfile::Builder::new().prefix(".build-").tempdir_in(plugins)?;
    let (manifest, component) = (format!("{name}.toml"), format!("{name}.wasm"));
    toolchain.build(dir, &stage.path().join(&component))?;
    let digest = Plugin::check_files(&dir.join(&manifest), &stage.path().join(&component), sandbox)?;

    // The manifest goes first, so that the new code never runs on the defaults.
    if dir.join(&manifest).exists() {
        std::fs::copy(dir.join(&manifest), stage.path().join(&manifest))?;
        std::fs::rename(stage.path().join(&manifest), plugins.join(&manifest))?;
    }
    std::fs::set_permissions(stage.path().join(&component), std::fs::Permissions::from_mode(0o644))?;
    std::fs::rename(stage.path().join(&component), plugins.join(&component))?;
    print::ignoring_closed_pipe(print::line(format_args!(
        "Built {} ({})",
        plugins.join(&component).display(),
        print::short_digest(&digest)
    )))
}

fn identify(dir: &Path) -> anyhow::Result<(Toolchain, String)> {
    let kinds = [
        (Toolchain::Cargo, "Cargo.toml", "/package/name"),
        (Toolchain::Python, "pyproject.toml", "/project/name"),
        (Toolchain::Node, "package.json", "/name"),
    ];
    let Some((toolchain, file, name_at)) = kinds.into_iter().find(|(_, file, _)| dir.join(file).exists()) else {
        bail!("{} has no Cargo.toml, pyproject.toml or package.json: make a project with `ondue new`", dir.display());
    };
    let path = dir.join(file);
    let description: Value = match toolchain {
        Toolchain::Node => read_text(&path, 1 << 20)
            .and_then(|text| Ok(serde_json::from_str(&text)?))
            .context(path.display().to_string())?,
        _ => read_toml(&path)?,
    };
    let name = description
        .pointer(name_at)
        .and_then(Value::as_str)
        .with_context(|| format!("{} names no package", path.display()))?;
    // Without an npm scope.
    Ok((toolchain, name.rsplit('/').next().unwrap_or(name).to_owned()))
}

impl Toolchain {
    fn build(self, dir: &Path, output: &Path) -> anyhow::Result<()> {
        let (program, script) = match self {
            Self::Cargo => return self.build_with_cargo(dir, output),
            Self::Python => ("python3", "ondue-sdk/build.py"),
            Self::Node => ("node", "ondue-sdk/build.mjs"),
        };
        ensure!(
            dir.join(script).exists(),
            "{} has no {script}: copy ondue-sdk from a project that `ondue new` made",
            dir.display()
        );
        self.run(Command::new(program).arg(script).arg(output).current_dir(dir).stdout(std::io::stderr())).map(drop)
    }

    fn build_with_cargo(self, dir: &Path, output: &Path) -> anyhow::Result<()> {
        let library = self
            .run(Command::new("rustc").args(["--print", "target-libdir", "--target", WASM_TARGET]).current_dir(dir))?;
        ensure!(
            Path::new(library.trim()).exists(),
            "Rust lacks its WebAssembly target: run `rustup target add {WASM_TARGET}`"
        );
        let arguments = ["build", "--release", "--target", WASM_TARGET, "--message-format", "json-render-diagnostics"];
        let messages = self.run(Command::new("cargo").args(arguments).current_dir(dir))?;
        let artifacts = messages.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let mut files = artifacts.flat_map(|mut message| {
            serde_json::from_value::<Vec<String>>(message["filenames"].take()).unwrap_or_default()
        });
        let built = files
            .find(|file| file.ends_with(".wasm"))
            .context(r#"cargo made no .wasm file: set crate-type = ["cdylib"] under [lib]"#)?;
        Ok(std::fs::copy(built, output).map(drop)?)
    }

    /// Returns standard output, unless that has been sent elsewhere.
    fn run(self, command: &mut Command) -> anyhow::Result<String> {
        let program = command.get_program().display().to_string();
        let install = match self {
            Self::Cargo => "curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --target wasm32-wasip2",
            Self::Python if cfg!(target_os = "macos") => "brew install python",
            Self::Python => "sudo apt-get install python3 python3-venv",
            Self::Node if cfg!(target_os = "macos") => "brew install node",
            Self::Node => "sudo apt-get install nodejs npm",
        };
        let output =
            command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().map_err(|error| match error.kind() {
                std::io::ErrorKind::NotFound => anyhow!("{program} is not installed: run `{install}`"),
                _ => anyhow!("cannot run {program}: {error}"),
            })?;
        ensure!(output.status.success(), "the build failed, and the plugin directory is as it was");
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
