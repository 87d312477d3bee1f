//! Reading the secrets that a manifest names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Deserializer, de::Error};

use crate::sandbox::secrets::Secrets;
use crate::text_file::read_text;

const MAX_SECRET_BYTES: u64 = 64 << 10;

/// Paths are relative to the plugin directory.
#[derive(Debug, Clone)]
pub enum Source {
    Env(String),
    File(PathBuf),
    Dir(PathBuf),
}

/// Serde's own errors would quote a secret that was written here by mistake.
impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        let only_entry = value.as_table().filter(|table| table.len() == 1).and_then(|table| table.iter().next());
        match only_entry.and_then(|(kind, place)| Some((kind.as_str(), place.as_str()?))) {
            Some(("env", name)) => Ok(Self::Env(name.into())),
            Some(("file", path)) => Ok(Self::File(path.into())),
            Some(("dir", path)) => Ok(Self::Dir(path.into())),
            _ => Err(D::Error::custom(
                r#"a secret is { env = "NAME" }, { file = "path" } or { dir = "path" }, never the value itself"#,
            )),
        }
    }
}

impl Source {
    /// `None` for a directory, which has many.
    pub fn read_value(&self, base: &Path) -> Option<anyhow::Result<String>> {
        match self {
            Self::Env(variable) => {
                let value = std::env::var(variable).ok().filter(|value| !value.is_empty());
                Some(value.ok_or_else(|| anyhow!("the variable {variable} is not set")))
            }
            Self::File(path) => Some(read_file(&base.join(path))),
            Self::Dir(_) => None,
        }
    }

    /// The paths whose change is a change of the secret.
    pub fn paths(&self, base: &Path) -> Vec<PathBuf> {
        match self {
            Self::Env(_) => Vec::new(),
            Self::File(path) => vec![base.join(path)],
            Self::Dir(path) => {
                files_in(&base.join(path)).unwrap_or_default().into_iter().chain([base.join(path)]).collect()
            }
        }
    }
}

/// Hidden entries are skipped: a Kubernetes volume keeps its versions there.
fn files_in(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = dir.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.is_file() && !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."));
    files.sort();
    Ok(files)
}

pub fn read(sources: &BTreeMap<String, Source>, base: &Path) -> anyhow::Result<Secrets> {
    let mut values = BTreeMap::new();
    for (name, source) in sources {
        let mut read_one = || {
            match source {
                Source::Env(_) | Source::File(_) => {
                    values.extend(source.read_value(base).transpose()?.map(|value| (name.clone(), value)));
                }
                Source::Dir(path) => {
                    let dir = base.join(path);
                    for file in files_in(&dir).with_context(|| dir.display().to_string())? {
                        // One tenant's bad file must not hold back every other's key.
                        match read_file(&file) {
                            Ok(value) => {
                                _ = values
                                    .insert(format!("{name}/{}", file.file_name().unwrap_or_default().display()), value)
                            }
                            Err(error) => {
                                tracing::warn!("a file of the secret {name} is left out: {:?}", format!("{error:#}"))
                            }
                        }
                    }
                }
            }
            anyhow::Ok(())
        };
        read_one().with_context(|| format!("the secret {name} is missing"))?;
    }
    Secrets::new(sources.keys().cloned().collect(), values)
}

/// Editors and `echo` end a file with a newline that is no part of the secret.
fn read_file(path: &Path) -> anyhow::Result<String> {
    let text = read_text(path, MAX_SECRET_BYTES).with_context(|| path.display().to_string())?;
    let value = text.trim_end_matches(['\r', '\n']);
    ensure!(!value.is_empty(), "{} is empty", path.display());
    Ok(value.to_owned())
}
