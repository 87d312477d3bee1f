//! The names of a queue's keys, all in the Cluster slot of its producers' set.

use super::KeyEncoding;
use crate::task::member::jdk_serialized;

impl KeyEncoding {
    pub(super) fn encode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Plain => text.as_bytes().to_vec(),
            Self::Jdk => jdk_serialized(text),
        }
    }
}

pub(super) struct Keys {
    /// The producers' sorted set.
    pub incoming: Vec<u8>,
    pub prefix: String,
    pub slot: u16,
}

impl Keys {
    pub fn new(name: &str, encoding: KeyEncoding) -> Self {
        let incoming = encoding.encode(name);
        let slot = slot(&incoming);
        let prefix = if encoding == KeyEncoding::Plain && !name.contains(['{', '}']) {
            format!("{{{name}}}:")
        } else {
            let tag = (0_u32..).find(|tag| self::slot(tag.to_string().as_bytes()) == slot);
            format!("{{{}}}{name}:", tag.expect("some number hashes to each slot"))
        };
        Self { incoming, prefix, slot }
    }

    pub fn of(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    pub fn due(&self, executor: &str) -> String {
        [&self.prefix, "due:", executor].concat()
    }

    /// The keys that an executor has to itself.
    pub fn of_executor(&self, executor: &str) -> [String; 3] {
        ["due:", "groups:", "history:"].map(|kind| [&self.prefix, kind, executor].concat())
    }
}

/// As the Cluster specification has it: only a non-empty part between the first braces is hashed.
pub(super) fn slot(key: &[u8]) -> u16 {
    let tag = key.iter().position(|byte| *byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        rest.iter().position(|byte| *byte == b'}').filter(|length| *length > 0).map(|length| &rest[..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % 16384
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_in_the_slot_of_the_producers_set() {
        assert_eq!(slot(b"123456789"), 0x31C3);
        for name in ["ondue", "{shop}:delay", "a{}b", "}{", "{", "x{y}z{w}", "延时"] {
            for encoding in [KeyEncoding::Plain, KeyEncoding::Jdk] {
                let keys = Keys::new(name, encoding);
                assert_eq!(slot(keys.of("stream:{other}").as_bytes()), slot(&keys.incoming), "{name}");
            }
        }
    }
}
