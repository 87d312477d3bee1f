//! Reading the text files that users write.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, anyhow};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error};

const WHOLE: &str = "a whole number above 0, without quotes";
const MAX_TOML_BYTES: u64 = 1 << 20;

/// UTF-8, from a source that may start with a byte-order mark of UTF-8 or UTF-16.
pub fn decoded(source: impl Read) -> BufReader<impl Read> {
    BufReader::with_capacity(
        64 << 10,
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source),
    )
}

/// A whole file of at most `most` bytes.
pub fn read_bytes(path: &Path, most: u64) -> anyhow::Result<Vec<u8>> {
    // Opening a FIFO would block.
    let metadata = path.metadata()?;
    anyhow::ensure!(metadata.is_file(), "it is not a regular file");
    anyhow::ensure!(metadata.len() <= most, "it is larger than the limit of {}", bytesize::ByteSize(most));
    Ok(std::fs::read(path)?)
}

pub fn read_text(path: &Path, most: u64) -> anyhow::Result<String> {
    Ok(std::io::read_to_string(decoded(read_bytes(path, most)?.as_slice()))?)
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    parse_toml(path, &read_toml_text(path)?)
}

pub fn read_toml_text(path: &Path) -> anyhow::Result<String> {
    read_text(path, MAX_TOML_BYTES).with_context(|| path.display().to_string())
}

/// An error names the file, the line and its key, but does not quote the line, which may hold a password.
pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> anyhow::Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = &text[..error.span().map_or(0, |span| span.start)];
        let line = before.rsplit('\n').next().unwrap_or_default();
        let key = line.split_once('=').map_or(String::new(), |(key, _)| format!("{}: ", key.trim()));
        let whole_line = text[before.len() - line.len()..].lines().next().unwrap_or_default();
        let odd_space = whole_line.chars().find(|c| c.is_whitespace() && !c.is_ascii());
        let hint =
            odd_space.map_or(String::new(), |c| format!(" (U+{:04X} on this line is not a plain space)", c as u32));
        anyhow!(
            "{}:{}: {key}{}{hint}",
            path.display(),
            before.matches('\n').count() + 1,
            error.message().trim().replace("a nonzero u32", WHOLE).replace("a nonzero u16", WHOLE)
        )
    })
}

/// A setting that is written as text, in a file as on the command line.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Parsed<T>(pub T);

pub trait Setting: Sized {
    fn parse(text: &str) -> Result<Self, crate::Invalid>;
}

impl<T: Setting> std::str::FromStr for Parsed<T> {
    type Err = crate::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        T::parse(text).map(Self)
    }
}

impl<'de, T: Setting> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // A bare number goes to the parser too, whose error says which units it takes.
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(D::Error::custom)
    }
}

impl Setting for std::time::Duration {
    fn parse(text: &str) -> Result<Self, crate::Invalid> {
        crate::task::time::parse_duration(text)
    }
}

impl Setting for bytesize::ByteSize {
    fn parse(text: &str) -> Result<Self, crate::Invalid> {
        let size = text.trim().parse().ok().filter(|_| text.contains(char::is_alphabetic));
        size.ok_or_else(|| crate::Invalid(format!("{text:?} is not a size: write it like 128MiB or 2GiB")))
    }
}

impl Setting for crate::task::limits::Rate {
    fn parse(text: &str) -> Result<Self, crate::Invalid> {
        text.parse()
    }
}

impl Setting for crate::sandbox::origins::Origin {
    fn parse(text: &str) -> Result<Self, crate::Invalid> {
        text.parse()
    }
}
