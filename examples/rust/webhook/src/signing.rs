//! The keys in the secret `signing_key`, and the signatures of Standard Webhooks.

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use ondue_sdk::{Error, Result, config};

const SECRET: &str = "signing_key";
const IS_A_DIRECTORY: &str =
    "signing_key is a directory, so the param must be {url, key, body}, with a key and no url under [config]";

/// One key, or several while the receiver changes from one to the next.
pub struct Keys(Vec<Hmac<sha2::Sha256>>);

impl Keys {
    /// The secret as one value. If it is a directory, that is an error, so that nothing goes out unsigned.
    pub fn shared() -> Result<Option<Self>> {
        match config::secret(SECRET) {
            Some(text) => Self::parse(SECRET, &text).map(Some),
            None if config::has_secret(SECRET) => Err(Error::retry(IS_A_DIRECTORY)),
            None => Ok(None),
        }
    }

    pub fn for_tenant(file: Option<&str>) -> Result<Option<Self>> {
        let Some(file) = file else { return Self::shared() };
        let name = format!("{SECRET}/{file}");
        let text = config::secret(&name).ok_or_else(|| format!("the directory {SECRET} has no file {file:?}"))?;
        Self::parse(&name, &text).map(Some)
    }

    /// A tenant's bad key must not keep the manifest from loading, so a directory's files are checked only when used.
    pub fn check(has_url: bool) -> Result<()> {
        if has_url || config::secret(SECRET).is_some() { Self::shared().map(drop) } else { Ok(()) }
    }

    /// Each key is base64, with or without the prefix `whsec_`, as the specification's libraries read it.
    fn parse(name: &str, text: &str) -> Result<Self> {
        let read = |key: &str| {
            let encoded = key.strip_prefix("whsec_").unwrap_or(key).trim_end_matches('=');
            let bytes = BASE64_STANDARD_NO_PAD.decode(encoded).ok().filter(|bytes| !bytes.is_empty())?;
            Hmac::new_from_slice(&bytes).ok()
        };
        let words: Vec<&str> = text.split_whitespace().collect();
        // `openssl rand -base64 64` wraps its one key over two lines, which must not pass for two keys.
        let are_told_apart = words.len() == 1 || words.iter().all(|word| word.starts_with("whsec_"));
        match words.into_iter().map(read).collect::<Option<Vec<_>>>() {
            Some(keys) if are_told_apart && !keys.is_empty() => Ok(Self(keys)),
            _ => Err(Error::retry(format!(
                "the secret {name} must hold keys that are each whsec_ followed by base64, \
                 with spaces or line breaks only between keys"
            ))),
        }
    }

    /// The value of `webhook-signature`: a signature by each key, with spaces between them.
    pub fn sign(self, id: &str, timestamp: u64, body: &str) -> String {
        let signatures = self.0.into_iter().map(|key| {
            let mac = key.chain_update(format!("{id}.{timestamp}.")).chain_update(body);
            format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()))
        });
        signatures.collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_the_one_that_openssl_makes() {
        let keys = Keys::parse(SECRET, "whsec_b25kdWUtdGVzdC1zaWduaW5nLWtleQ==").unwrap();
        assert_eq!(keys.sign("msg_1", 1_800_000_000, r#"{"a": 1}"#), "v1,i17pBKnixjQKjXY3ZVdZRhFumDblZ1u01zicx7nIKEo=");
    }
}
