//! `ondue new`: a project with its own copy of the SDK, so that it builds anywhere.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use include_dir::{Dir, DirEntry, include_dir};

use crate::cli::{Exit, Outcome, print};

/// Links into the repository. A package leaves out any directory with a `Cargo.toml`, so those are `Cargo.toml.in`.
static BUNDLE: Dir = include_dir!("$CARGO_MANIFEST_DIR/bundle");

const MANIFEST: &str = r#"# The plugin's limits and grants. It can reach nothing that is not granted here.
# timeout = "30s"
# attempts = 36
# allow_http = ["https://api.example.com"]

# [config]
# url = "https://api.example.com/hooks"

# [secrets]
# token = { env = "API_TOKEN" }
"#;

const RUST_WORKSPACE: &str = "\n[workspace]\n\n[profile.release]\ncodegen-units = 1\nstrip = \"debuginfo\"\n";

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Language {
    Rust,
    Python,
    Js,
    Ts,
}

#[derive(clap::Args)]
pub struct New {
    /// The directory to create, whose name is the executor's
    #[arg(required_unless_present = "example")]
    name: Option<PathBuf>,
    #[arg(long, default_value = "rust")]
    lang: Language,
    /// Start from one of the Rust examples
    #[arg(long, conflicts_with = "lang", value_parser = examples())]
    example: Option<String>,
}

fn bundled(path: &str) -> &'static Dir<'static> {
    BUNDLE.get_dir(path).expect("it is in the bundle")
}

fn examples() -> Vec<&'static str> {
    bundled("examples").dirs().filter_map(|dir| dir.path().file_name()?.to_str()).collect()
}

impl New {
    pub fn run(self) -> Outcome {
        let dir = self.name.or(self.example.as_ref().map(PathBuf::from)).unwrap_or_default();
        let name = dir.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        // What Cargo, Python's packaging and npm all take for a name.
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.ends_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        ensure!(is_plain, "{name:?} cannot name a project: use letters, digits, - and _, and start with a letter");
        ensure!(
            !["ondue", "ondue-sdk"].contains(&name),
            "the name {name} is taken by ondue's own files: choose another"
        );
        ensure!(
            dir.read_dir().map_or(true, |mut entries| entries.next().is_none()),
            "{} exists and is not empty",
            dir.display()
        );

        let (template, sdk, test) = match self.lang {
            Language::Rust => ("templates/rust", "rust-sdk", "cargo test"),
            Language::Python => ("templates/python", "python-sdk", ".venv/bin/pytest"),
            Language::Js => ("templates/js", "js-sdk", "npm test"),
            Language::Ts => ("templates/ts", "js-sdk", "npm test"),
        };
        let source = bundled(&self.example.as_ref().map_or(template.into(), |example| format!("examples/{example}")));
        let own_name = format!("\"{}\"", self.example.as_deref().unwrap_or("__NAME__"));
        let adapt = |file: &str, text: &str| match file {
            "Cargo.toml" => {
                text.replacen(&own_name, &format!("\"{name}\""), 1).replace("../../../sdk/rust", "ondue-sdk")
                    + RUST_WORKSPACE
            }
            // An example may be granted its own executor.
            "manifest.toml" => {
                text.replace(&format!("allow_schedule = [{own_name}]"), &format!("allow_schedule = [\"{name}\"]"))
            }
            _ => text.replace("__NAME__", name),
        };
        let write = || {
            copy(source, &dir, &adapt)?;
            copy(bundled(sdk), &dir.join("ondue-sdk"), &|_, text| text.to_owned())?;
            if self.example.is_some() {
                std::fs::write(dir.join(".gitignore"), "/target\n")?;
            }
            let (given, manifest) = (dir.join("manifest.toml"), dir.join(format!("{name}.toml")));
            if given.exists() { std::fs::rename(given, manifest) } else { std::fs::write(manifest, MANIFEST) }
        };
        write().with_context(|| format!("cannot write {}", dir.display()))?;
        print::line(format_args!("Created {0}. Next:\n  cd {0}\n  ondue build\n  {test}", dir.display()))?;
        Ok(Exit::Success)
    }
}

fn copy(source: &Dir, to: &Path, adapt: &dyn Fn(&str, &str) -> String) -> std::io::Result<()> {
    std::fs::create_dir_all(to)?;
    for entry in source.entries() {
        let name = match entry.path().file_name().and_then(|name| name.to_str()).unwrap_or_default() {
            "gitignore" => ".gitignore",
            "Cargo.toml.in" => "Cargo.toml",
            // The SDKs' own tests.
            "test" | "tests" if to.ends_with("ondue-sdk") => continue,
            "__pycache__" | "node_modules" => continue,
            name => name,
        };
        match entry {
            DirEntry::Dir(dir) => copy(dir, &to.join(name), adapt)?,
            DirEntry::File(file) => {
                std::fs::write(to.join(name), adapt(name, &String::from_utf8_lossy(file.contents())))?
            }
        }
    }
    Ok(())
}
