//! The members that producers put in the sorted set: one JSON message in any of three encodings.

use std::borrow::Cow;
use std::fmt;

use serde::Serialize;
use serde_json::value::RawValue;

use super::member_fields::{Field, Fields, Respelt};
use super::time::parse_duration;
use super::{Invalid, MAX_JSON_BYTES, NewTask, check_id, check_length, traceparent};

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
    pub oddities: Vec<Oddity>,
}

/// Something in a member that does not stop it from running, but that its producer is unlikely to have meant. It is
/// displayed as what follows "a member has".
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Oddity {
    /// A field such as `task_id`. It is not taken for `taskId`, since it may be the producer's own.
    Unread { spelling: String, resembles: Field },
    /// An id or a group such as `1001.0`.
    NotWhole(Field),
    /// An id or a group of 0, which is what Go writes for a number that was not set.
    Zero(Field),
}

impl fmt::Display for Oddity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unread { spelling, resembles } => {
                let name = resembles.name();
                write!(f, "the field `{spelling}`, which ondue does not read: if it is meant as `{name}`, spell it so")
            }
            Self::Zero(field) => write!(
                f,
                "a `{}` of 0, which all members that have it share: leave the field out where it is not set",
                field.name()
            ),
            Self::NotWhole(field) => write!(
                f,
                "a `{}` that is a number with a point or an exponent, which is kept as written: 1001.0 is not 1001",
                field.name()
            ),
        }
    }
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

impl Member {
    pub fn decode(&self) -> Result<Message, Invalid> {
        check_length("member", self.bytes.len(), MAX_MEMBER_BYTES)?;
        let text = unwrap_text(&self.bytes)?;
        if !text.trim_start().starts_with('{') {
            serde_json::from_str::<&RawValue>(&text).map_err(not_json)?;
            return Err(Invalid("the member is not a JSON object".into()));
        }
        let mut fields = Fields::default();
        fields.read(&text).map_err(not_json)?;
        if let Some(field) = fields.repeated {
            return Err(Invalid(format!("the message has the field {} twice", field.name())));
        }
        let executor = executor(&fields)?;
        let unique_key = text_of(&fields, Field::UniqueKey)?;
        let marker = match (&unique_key, text_of(&fields, Field::Topic)?) {
            (Some(unique_key), Some(_)) => {
                // Java writes a missing number as "null" when it joins strings.
                let time = text_of(&fields, Field::TriggerTime)?;
                Some(Marker { subject: [&executor, time.as_deref().unwrap_or("null"), unique_key].concat() })
            }
            _ => None,
        };
        let param = fields.get(Field::Param).or_else(|| Some(respelt_param(&fields)?.value));
        let task = NewTask {
            id: text_of(&fields, Field::TaskId)?,
            group: text_of(&fields, Field::Group)?.or_else(|| unique_key.clone()),
            // Zero is what Go, and others, write for a field that was not set.
            expires: text_of(&fields, Field::Expires)?
                .map(|text| parse_duration(&text).map_err(|error| Invalid(format!("expires: {error}"))))
                .transpose()?
                .filter(|after| !after.is_zero()),
            traceparent: text_of(&fields, Field::Traceparent).ok().flatten().as_deref().and_then(traceparent::usable),
            ..NewTask::raw(executor, param.unwrap_or(RawValue::NULL).to_owned())
        };
        task.check_runnable()?;
        let oddities = oddities(&fields);
        Ok(Message { text: text.into_owned(), task, unique_key, marker, oddities })
    }

    /// What stands for a member that cannot be decoded: a task without an executor, which has the member's `taskId` if
    /// that much can be read.
    pub fn unrunnable_task(&self) -> NewTask {
        let text = unwrap_text(&self.bytes).unwrap_or_else(|_| String::from_utf8_lossy(&self.bytes));
        let mut fields = Fields::default();
        _ = fields.read(&text);
        // A number at the very end may have lost digits.
        let id = fields.get(Field::TaskId).filter(|id| !text.ends_with(id.get()));
        let id = scalar("taskId", id).ok().flatten();
        let id = id.filter(|id| check_id(id).is_ok() && !id.contains(char::REPLACEMENT_CHARACTER));
        NewTask { id, ..NewTask::raw("", Box::default()) }
    }
}

#[inline]
fn text_of(fields: &Fields, field: Field) -> Result<Option<String>, Invalid> {
    fields.get(field).map_or(Ok(None), |value| scalar(field.name(), Some(value)))
}

fn executor(fields: &Fields) -> Result<String, Invalid> {
    if let Some(executor) = text_of(fields, Field::Executor)? {
        return Ok(executor);
    }
    let mut found: Option<(&str, String)> = None;
    for Respelt { spelling, value, .. } in fields.other_spellings(Field::Executor) {
        let Some(executor) = scalar(spelling, Some(value))? else { continue };
        if let Some((earlier, _)) = found.filter(|(_, earlier)| *earlier != executor) {
            return Err(Invalid(format!("{earlier} and {spelling} name different executors")));
        }
        found = Some((spelling, executor));
    }
    found.map(|(_, executor)| executor).ok_or_else(|| Invalid("the message has no triggerExecutor".into()))
}

/// What takes the place of a missing `param`: `Param` if there is one, or else `params`. A value that is too large for a
/// `param` is left in the message, where the guest can still read it.
fn respelt_param<'f, 'a>(fields: &'f Fields<'a>) -> Option<&'f Respelt<'a>> {
    let nearest = fields.other_spellings(Field::Param).min_by_key(|param| param.spelling.len());
    nearest.filter(|param| param.value.get().len() <= MAX_JSON_BYTES)
}

fn oddities(fields: &Fields) -> Vec<Oddity> {
    let mut oddities = Vec::new();
    for Respelt { field, spelling, .. } in &fields.respelt {
        let is_read = match field {
            Field::Executor => true,
            Field::Param => respelt_param(fields).is_some_and(|param| param.spelling == *spelling),
            _ => false,
        };
        // Beside the field's own name, another spelling is plainly the producer's own field.
        if !is_read && fields.get(*field).is_none() {
            oddities.push(Oddity::Unread { spelling: spelling.clone(), resembles: *field });
        }
    }
    for field in [Field::TaskId, Field::Group] {
        if fields.get(field).is_some_and(has_point_or_exponent) {
            oddities.push(Oddity::NotWhole(field));
        } else if fields.get(field).is_some_and(|value| value.get() == "0") {
            oddities.push(Oddity::Zero(field));
        }
    }
    oddities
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

fn is_number(json: &str) -> bool {
    json.starts_with(|c: char| c == '-' || c.is_ascii_digit())
}

pub(super) fn has_point_or_exponent(value: &RawValue) -> bool {
    is_number(value.get()) && value.get().contains(['.', 'e', 'E'])
}

/// A string, or a number as it was written. An empty string and `null` count as left out.
pub(super) fn scalar(name: &str, value: Option<&RawValue>) -> Result<Option<String>, Invalid> {
    let Some(json) = value.map(RawValue::get).filter(|json| *json != "null") else { return Ok(None) };
    if is_number(json) {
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
