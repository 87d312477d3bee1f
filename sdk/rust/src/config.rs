//! The manifest's `[config]` and `[secrets]`.

use crate::{Refused, host};

/// A value that is not a string in the manifest comes as JSON.
pub fn get(name: &str) -> Option<String> {
    host::config::get(name)
}

/// Like [`get`], with an error that says what to add. Through `?` the task retries, and so waits for the mend.
pub fn require(name: &str) -> Result<String, Refused> {
    get(name).ok_or_else(|| Refused(format!("{name} is not set: add it under [config] in the manifest")))
}

/// A file in a directory of secrets is named `<secret>/<file>`.
pub fn secret(name: &str) -> Option<String> {
    host::config::secret(name)
}

/// Whether the manifest has this secret, be it one value or a directory.
pub fn has_secret(name: &str) -> bool {
    host::config::has_secret(name)
}
