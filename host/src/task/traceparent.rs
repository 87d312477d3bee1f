//! The `traceparent` of W3C Trace Context, which ties a task's attempts to the trace of its producer.

use super::Invalid;
use super::text::clip;

/// A stored task gives its length in one byte.
pub(super) const MAX_BYTES: usize = 255;

/// The value to pass on, which is always of version 00.
///
/// `None` is for text of the right form that names no trace: version `ff`, or an id of zeros. A tracer that is switched
/// off gives such ids, so they are no reason to refuse a task.
pub fn read(text: &str) -> Result<Option<String>, Invalid> {
    let mut parts = text.trim_ascii().split('-');
    let mut hex = |digits: usize| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        parts.next().filter(|part| part.len() == digits && part.bytes().all(is_digit))
    };
    let (Some(version), Some(trace), Some(parent), Some(flags)) = (hex(2), hex(32), hex(16), hex(2)) else {
        return Err(malformed(text));
    };
    // Only a later version may have more parts.
    if version == "00" && parts.next().is_some() {
        return Err(malformed(text));
    }
    if version == "ff" || [trace, parent].iter().any(|id| id.bytes().all(|digit| digit == b'0')) {
        return Ok(None);
    }
    // Of a later version's flags, only the lowest bit, "sampled", is known to keep its meaning.
    let flags = match version {
        "00" => flags,
        _ if u8::from_str_radix(flags, 16).is_ok_and(|flags| flags & 1 == 1) => "01",
        _ => "00",
    };
    Ok(Some(["00", trace, parent, flags].join("-")))
}

/// For where a bad value must only break the trace, as W3C Trace Context asks of a receiver.
pub fn usable(text: &str) -> Option<String> {
    read(text).ok().flatten()
}

fn malformed(text: &str) -> Invalid {
    let text = clip(text, 80);
    Invalid(format!("the traceparent {text:?} is not of the form 00-<32 hex>-<16 hex>-<2 hex>, in lower case"))
}
