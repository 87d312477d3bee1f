//! The members that producers put in the sorted set: one JSON message in any of three encodings.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::time::parse_duration;
use super::{Invalid, NewTask, check_length};

/// Quoting can treble a `param` of the largest size.
pub const MAX_MEMBER_BYTES: usize = 4 << 20;

const JDK_MAGIC: [u8; 4] = [0xAC, 0xED, 0x00, 0x05];
const JDK_STRING: u8 = 0x74;
const JDK_LONG_STRING: u8 = 0x7C;

/// A member of the producers' sorted set, as it was written.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(into = "MemberFields")]
pub struct Member {
    pub bytes: Vec<u8>,
    pub score: f64,
}

/// What a member says.
#[derive(Debug)]
pub struct Message {
    /// The JSON object, out of its encoding.
    pub text: String,
    /// Due at once: the due time is the member's score.
    pub task: NewTask,
    pub unique_key: Option<String>,
    /// The key that a Lilishop producer sets with the task, and deletes to cancel it.
    pub marker: Option<Marker>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Marker {
    /// The executor, trigger time and unique key: the same for a task and its edited twin.
    pub subject: String,
}

impl Marker {
    /// Java's `String.hashCode` of the subject, which names the key.
    pub fn hash(&self) -> i32 {
        self.subject.encode_utf16().fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields<'a> {
    #[serde(borrow)]
    trigger_executor: Option<&'a RawValue>,
    param: Option<&'a RawValue>,
    task_id: Option<&'a RawValue>,
    group: Option<&'a RawValue>,
    expires: Option<&'a RawValue>,
    traceparent: Option<&'a RawValue>,
    trigger_time: Option<&'a RawValue>,
    unique_key: Option<&'a RawValue>,
    topic: Option<&'a RawValue>,
}

impl Member {
    pub fn decode(&self) -> Result<Message, Invalid> {
        check_length("member", self.bytes.len(), MAX_MEMBER_BYTES)?;
        let text = unwrap_text(&self.bytes)?;
        if !text.trim_start().starts_with('{') {
            serde_json::from_str::<&RawValue>(&text).map_err(not_json)?;
            return Err(Invalid("the member is not a JSON object".into()));
        }
        let fields: Fields = serde_json::from_str(&text).map_err(not_json)?;
        let executor = scalar("triggerExecutor", fields.trigger_executor)?
            .ok_or_else(|| Invalid("the message has no triggerExecutor".into()))?;
        let unique_key = scalar("uniqueKey", fields.unique_key)?;
        let marker = match (&unique_key, scalar("topic", fields.topic)?) {
            (Some(unique_key), Some(_)) => {
                // Java writes a missing number as "null" when it joins strings.
                let time = scalar("triggerTime", fields.trigger_time)?;
                Some(Marker { subject: [&executor, time.as_deref().unwrap_or("null"), unique_key].concat() })
            }
            _ => None,
        };
        let task = NewTask {
            id: scalar("taskId", fields.task_id)?,
            group: scalar("group", fields.group)?.or_else(|| unique_key.clone()),
            expires: scalar("expires", fields.expires)?
                .map(|text| parse_duration(&text).map_err(|error| Invalid(format!("expires: {error}"))))
                .transpose()?,
            // As W3C Trace Context asks, a bad one only breaks the trace.
            traceparent: scalar("traceparent", fields.traceparent)
                .ok()
                .flatten()
                .filter(|text| super::new::is_traceparent(text)),
            ..NewTask::raw(executor, fields.param.unwrap_or(RawValue::NULL).to_owned())
        };
        task.check()?;
        Ok(Message { text: text.into_owned(), task, unique_key, marker })
    }
}

/// A member as JSON.
#[derive(Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
pub struct MemberFields {
    /// What a producer put in the sorted set, for a task that came that way.
    #[serde(skip_serializing_if = "Option::is_none")]
    member: Option<String>,
    /// The same, where it is not text.
    #[serde(skip_serializing_if = "Option::is_none")]
    member_base64: Option<String>,
    #[cfg_attr(feature = "daemon", schema(value_type = Option<f64>))]
    score: Option<serde_json::Number>,
}

impl From<Member> for MemberFields {
    fn from(Member { bytes, score }: Member) -> Self {
        let is_whole = score.fract() == 0.0 && score.abs() < 9e18;
        let score = if is_whole {
            Some((score as i64).into())
        } else {
            serde_json::Number::from_f64(score.clamp(f64::MIN, f64::MAX))
        };
        match String::from_utf8(bytes) {
            Ok(text) => Self { member: Some(text), member_base64: None, score },
            Err(error) => {
                Self { member: None, member_base64: Some(data_encoding::BASE64.encode(error.as_bytes())), score }
            }
        }
    }
}

fn not_json(error: serde_json::Error) -> Invalid {
    Invalid(format!("the member is not valid JSON: {error}"))
}

/// A string, or a number as it was written. An empty string counts as left out.
pub(super) fn scalar(name: &str, value: Option<&RawValue>) -> Result<Option<String>, Invalid> {
    let Some(json) = value.map(RawValue::get) else { return Ok(None) };
    if json.starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
        return Ok(Some(json.to_owned()));
    }
    let text: String = serde_json::from_str(json).map_err(|_| Invalid(format!("{name} must be a string")))?;
    Ok(Some(text).filter(|text| !text.is_empty()))
}

fn unwrap_text(bytes: &[u8]) -> Result<Cow<'_, str>, Invalid> {
    if let Some(stream) = bytes.strip_prefix(&JDK_MAGIC) {
        return jdk_string(stream)
            .ok_or_else(|| Invalid("the member is a Java stream, but not one whole string".into()));
    }
    let text = str::from_utf8(bytes).map_err(|error| Invalid(format!("the member is not UTF-8: {error}")))?;
    let text = text.trim_start_matches('\u{feff}');
    if text.trim_start().starts_with('"') {
        return serde_json::from_str::<String>(text).map(Cow::Owned).map_err(not_json);
    }
    Ok(text.into())
}

fn jdk_string(stream: &[u8]) -> Option<Cow<'_, str>> {
    let (length, text) = match stream.split_first()? {
        (&JDK_STRING, rest) => {
            rest.split_first_chunk().map(|(length, text)| (u16::from_be_bytes(*length).into(), text))?
        }
        (&JDK_LONG_STRING, rest) => {
            rest.split_first_chunk().map(|(length, text)| (u64::from_be_bytes(*length), text))?
        }
        _ => return None,
    };
    (length == text.len() as u64).then(|| cesu8::from_java_cesu8(text).ok())?
}

/// A string as the JDK's serializer writes it, which an unconfigured `RedisTemplate` does to keys too.
pub fn jdk_serialized(text: &str) -> Vec<u8> {
    let text = cesu8::to_java_cesu8(text);
    match u16::try_from(text.len()) {
        Ok(length) => [&JDK_MAGIC[..], &[JDK_STRING], &length.to_be_bytes(), &text].concat(),
        Err(_) => [&JDK_MAGIC[..], &[JDK_LONG_STRING], &(text.len() as u64).to_be_bytes(), &text].concat(),
    }
}
