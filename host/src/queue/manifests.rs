//! Which executors have had a manifest. Redis holds only their names, since whoever can write to it must not be able to
//! grant a plugin anything.

use std::collections::BTreeSet;

use serde_json::json;

use super::script::script;
use super::{Queue, Result};

#[doc(hidden)]
impl Queue {
    pub async fn executors_with_manifests(&self) -> Result<BTreeSet<String>> {
        let (names,): (Vec<Vec<u8>>,) = self.query(redis::pipe().smembers(self.keys.of("manifests"))).await?;
        Ok(names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect())
    }

    /// `removed` are the executors whose plugin was removed whole.
    pub async fn note_manifests(&self, present: &[&str], removed: &[&str]) -> Result<()> {
        let request = json!({ "present": present, "removed": removed });
        script!(Drain, "note_manifests").send::<bool>(self, &request).await.map(drop)
    }
}
