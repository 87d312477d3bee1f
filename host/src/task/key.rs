//! The value that tells one task from every other, a replacement included.

use std::fmt;
use std::sync::{LazyLock, Mutex};

use sha2::{Digest, Sha256};

/// Crockford's alphabet sorts as its values do.
static BASE32: LazyLock<data_encoding::Encoding> = LazyLock::new(|| {
    let mut specification = data_encoding::Specification::new();
    specification.symbols.push_str("0123456789abcdefghjkmnpqrstvwxyz");
    specification.encoding().expect("32 distinct symbols")
});

/// A task's id when the producer gives none, and its idempotency key unless that is derived from its origin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 16]);

impl Key {
    pub const TEXT_BYTES: usize = 26;

    /// 48 bits of time and 80 random ones. One process's keys always rise, which orders tasks that are due together.
    pub fn next() -> Self {
        static LAST: Mutex<u128> = Mutex::new(0);
        let now = u128::from(super::time::local_ms());
        let mut last = LAST.lock().unwrap();
        *last = if now > *last >> 80 { (now << 80) | (rand::random::<u128>() >> 48) } else { *last + 1 };
        Self(last.to_be_bytes())
    }

    pub fn parse(text: &str) -> Option<Self> {
        BASE32.decode(text.as_bytes()).ok()?.try_into().ok().map(Self)
    }

    /// The same for the same parts, so that a task which is made again from its origin has the key that it had.
    pub fn derived(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        Self(*hash.finalize().first_chunk().expect("32 bytes"))
    }

    /// For tokens and request ids.
    pub fn random() -> Self {
        Self(rand::random())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(BASE32.encode_mut_str(&self.0, &mut [0; Self::TEXT_BYTES]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_rise_as_text_too() {
        let keys: Vec<String> = (0..5000).map(|_| Key::next().to_string()).collect();
        assert!(keys.is_sorted_by(|a, b| a < b));
    }
}
