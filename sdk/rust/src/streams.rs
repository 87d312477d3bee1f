//! The Redis streams in the manifest's `allow_publish`.

use crate::{Refused, host};

/// Adds a message to `{<queue>}:stream:<name>` when the attempt is done.
pub fn publish(name: &str, fields: &[(&str, &str)]) -> Result<(), Refused> {
    let fields: Vec<_> = fields.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    host::streams::publish(name, &fields).map_err(Refused)
}
