//! The stored form of a task, as docs/storage.md lays it out. Rust writes specs and Lua writes statuses.

use bytes::{Buf, BufMut};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::task::member::Member;
use crate::task::report::Waiting;
use crate::task::time::millis;
use crate::task::{Failure, Invalid, Key, NewTask, State, Task};

const HAS_OPTIONS: u8 = 1;
const IS_MEMBER: u8 = 2;
const HAS_TRACEPARENT: u8 = 4;
/// A MessagePack map of further fields. Scripts carry it along, and a release skips the fields that it does not know.
const HAS_NAMED_FIELDS: u8 = 8;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct NamedFields {
    /// The idempotency key, where that is not the task's own. `record.with_own_key` needs it to end the header.
    #[serde(with = "serde_bytes")]
    origin: Option<[u8; 16]>,
}

/// A large payload is stored apart, so that a batch of specs can be read without knowing their sizes. From about this
/// size on, an entry of its own costs Redis less than passing it through Lua.
pub(super) fn is_blob(payload_bytes: usize) -> bool {
    payload_bytes > 2048
}

/// A spec up to its payload, without the due time, which a script puts in front.
/// With a `score`, the payload is the member that had it; without, the `param`.
pub(super) fn header(task: &NewTask, key: Key, payload_bytes: usize, score: Option<f64>) -> Vec<u8> {
    let blob_bytes = if is_blob(payload_bytes) { payload_bytes } else { 0 };
    let has_options = task.group.is_some() || task.expires.is_some() || blob_bytes > 0;
    let flag = |set: bool, flag: u8| if set { flag } else { 0 };

    let mut header = Vec::with_capacity(128 + if score.is_some() { 0 } else { payload_bytes - blob_bytes });
    header.put_u8(
        flag(has_options, HAS_OPTIONS)
            | flag(score.is_some(), IS_MEMBER)
            | flag(task.traceparent.is_some(), HAS_TRACEPARENT)
            | flag(task.origin.is_some(), HAS_NAMED_FIELDS),
    );
    header.put_slice(&key.0);
    put_text(&mut header, 1, &task.executor);
    if has_options {
        header.put_uint(task.expires.map_or(0, millis), 6);
        header.put_uint(blob_bytes as u64, 4);
        put_text(&mut header, 2, task.group.as_deref().unwrap_or_default());
    }
    if let Some(score) = score {
        header.put_f64(score);
    }
    if let Some(traceparent) = &task.traceparent {
        put_text(&mut header, 1, traceparent);
    }
    if let Some(origin) = task.origin {
        let fields = rmp_serde::to_vec_named(&NamedFields { origin: Some(origin.0) }).expect("plain data");
        header.put_u16(fields.len() as u16);
        header.extend(fields);
    }
    header
}

fn put_text(header: &mut Vec<u8>, length_bytes: usize, text: &str) {
    header.put_uint(text.len() as u64, length_bytes);
    header.put_slice(text.as_bytes());
}

fn get_text<'a>(bytes: &mut &'a [u8], length_bytes: usize) -> Option<&'a str> {
    let length = bytes.try_get_uint(length_bytes).ok()?;
    str::from_utf8(bytes.split_off(..length as usize)?).ok()
}

pub(super) struct Spec<'a> {
    pub first_due_ms: u64,
    pub key: Key,
    pub idempotency_key: Key,
    pub executor: &'a str,
    expires_after_ms: Option<u64>,
    pub group: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    pub blob_bytes: u64,
    score: Option<f64>,
    inline: &'a [u8],
}

pub(super) enum Payload {
    Param(String),
    Member(Member),
}

pub(super) fn damaged() -> Invalid {
    Invalid("the task's record in Redis is damaged".into())
}

impl<'a> Spec<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let first_due_ms = bytes.try_get_uint(6).ok()?;
        let kind = bytes.try_get_u8().ok()?;
        let key = Key(bytes.split_off(..16)?.try_into().ok()?);
        let executor = get_text(&mut bytes, 1)?;
        let (expires_ms, blob_bytes, group) = match kind & HAS_OPTIONS {
            0 => (0, 0, ""),
            _ => (bytes.try_get_uint(6).ok()?, bytes.try_get_uint(4).ok()?, get_text(&mut bytes, 2)?),
        };
        let score = if kind & IS_MEMBER == 0 { None } else { Some(bytes.try_get_f64().ok()?) };
        let traceparent = if kind & HAS_TRACEPARENT == 0 { None } else { Some(get_text(&mut bytes, 1)?) };
        let mut named = NamedFields::default();
        if kind & HAS_NAMED_FIELDS != 0 {
            let length = bytes.try_get_u16().ok()?;
            named = rmp_serde::from_slice(bytes.split_off(..length.into())?).ok()?;
        }
        Some(Self {
            first_due_ms,
            key,
            idempotency_key: named.origin.map_or(key, Key),
            executor,
            expires_after_ms: nonzero(expires_ms),
            group: Some(group).filter(|group| !group.is_empty()),
            traceparent,
            blob_bytes,
            score,
            inline: bytes,
        })
    }

    pub fn expires_ms(&self) -> Option<u64> {
        self.expires_after_ms.map(|after| self.first_due_ms + after)
    }

    /// `blob` is empty where none is stored. `None` if either is damaged.
    pub fn payload(&self, blob: Vec<u8>) -> Option<Payload> {
        if self.blob_bytes != blob.len() as u64 {
            return None;
        }
        let bytes = if blob.is_empty() { self.inline.to_vec() } else { blob };
        match self.score {
            Some(score) => Some(Payload::Member(Member { bytes, score })),
            None => String::from_utf8(bytes).ok().map(Payload::Param),
        }
    }
}

/// A map of these fields, with any that has its default left out. Format 1 stored an array of the first 17, in this
/// order, which serde reads too.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    pub state: State,
    _token: IgnoredAny,
    pub attempts: u32,
    pub lost: u32,
    _conflicts: IgnoredAny,
    due: u64,
    started: u64,
    finished: u64,
    digest: ByteBuf,
    _size: IgnoredAny,
    lane: ByteBuf,
    _holds_group: IgnoredAny,
    pub admitted: bool,
    cancelling: bool,
    replaced: bool,
    _has_other_entries: IgnoredAny,
    error: ByteBuf,

    claimed: u64,
    claim_digest: ByteBuf,
    error_in_failures: bool,
    failures_dropped: u32,
    pub committing: bool,
    pub generation: u32,
    pub cuts: u32,
}

impl Status {
    /// A task that only waits for its first attempt has none.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() { Some(Self::default()) } else { rmp_serde::from_slice(bytes).ok() }
    }

    /// When its next attempt is due, if that is not its first due time.
    pub fn due_ms(&self) -> Option<u64> {
        nonzero(self.due)
    }

    /// What its lane makes it wait for.
    pub fn lane(&self) -> Option<Waiting> {
        lane(&self.lane)
    }
}

/// Tells a lane from a group by the line's name. The names are those of `lua/modules/lanes.lua`.
fn lane(line: &[u8]) -> Option<Waiting> {
    let name = line.strip_prefix(b"\xff")?;
    Some(if name == b"suspects" { Waiting::LostLeases } else { Waiting::Conflict })
}

/// A member of the sorted set `lines`.
pub(super) struct Place<'a> {
    line: &'a [u8],
    pub due_ms: u64,
    pub id: &'a [u8],
}

impl<'a> Place<'a> {
    pub fn read(member: &'a [u8]) -> Option<Self> {
        let mut rest = &member[member.iter().position(|byte| *byte == 0)? + 1..];
        let line_length = rest.try_get_u16().ok()?;
        let line = rest.split_off(..line_length.into())?;
        Some(Self { line, due_ms: rest.try_get_uint(6).ok()?, id: rest.get(size_of::<Key>()..)? })
    }

    /// The bounds of an executor's places, for `ZRANGEBYLEX`.
    pub fn range_of(executor: &str) -> (String, String) {
        (format!("[{executor}\0"), format!("({executor}\u{1}"))
    }

    pub fn waits_for(&self) -> Waiting {
        lane(self.line).unwrap_or(Waiting::Group)
    }
}

/// As `lua/modules/failures.lua` writes it.
#[derive(Deserialize)]
struct FailureLog {
    details: Vec<FailureDetail>,
    attempts: Vec<FailedAttempt>,
}

#[derive(Deserialize)]
struct FailureDetail {
    error: String,
    logs: Vec<String>,
    digest: ByteBuf,
    count: u32,
}

#[derive(Deserialize)]
struct FailedAttempt {
    at: u64,
    number: u32,
    /// Counts from 1.
    detail: usize,
}

fn read_failures(bytes: &[u8]) -> Vec<Failure> {
    if let Ok(FailureLog { details, attempts }) = rmp_serde::from_slice(bytes) {
        let failure = |attempt: FailedAttempt| {
            let FailureDetail { error, logs, digest, count } = details.get(attempt.detail.checked_sub(1)?)?;
            let (error, logs) = (error.clone(), logs.clone());
            Some(Failure {
                at_ms: attempt.at,
                attempt: attempt.number,
                digest: hex(digest),
                error,
                logs,
                count: *count,
            })
        };
        return attempts.into_iter().filter_map(failure).collect();
    }
    let in_format_1: Vec<(u64, u32, ByteBuf, String, Vec<String>)> = rmp_serde::from_slice(bytes).unwrap_or_default();
    let failure = |(at_ms, attempt, digest, error, logs): (_, _, ByteBuf, _, _)| Failure {
        at_ms,
        attempt,
        digest: hex(&digest),
        error,
        logs,
        count: 1,
    };
    in_format_1.into_iter().map(failure).collect()
}

/// Everything stored for one task, each part empty where there is none.
#[derive(Deserialize)]
pub(super) struct Record {
    spec: ByteBuf,
    status: ByteBuf,
    blob: ByteBuf,
    result: ByteBuf,
    failures: ByteBuf,
}

impl Record {
    pub fn into_task(self, id: &str) -> Option<Task> {
        if self.spec.is_empty() && self.status.is_empty() {
            return None;
        }
        let text = |bytes: &[u8]| Some(String::from_utf8_lossy(bytes).into_owned()).filter(|text| !text.is_empty());
        let json = |text: String| serde_json::value::RawValue::from_string(text).ok();
        let (status, failures) = (Status::read(&self.status).unwrap_or_default(), read_failures(&self.failures));
        let whole_error = failures.last().filter(|_| status.error_in_failures).map(|failure| failure.error.clone());
        // Redis learns when a guest started only as its attempt ends. Until then, the claim stands in for that.
        let (started, digest) = match status.claimed {
            0 => (status.started, &status.digest),
            claimed => (claimed, &status.claim_digest),
        };
        let mut task = Task {
            id: id.to_owned(),
            state: status.state,
            result: text(&self.result).and_then(json),
            error: whole_error.or_else(|| text(&status.error)),
            attempts: status.attempts,
            lost_leases: status.lost,
            started_ms: nonzero(started),
            finished_ms: nonzero(status.finished),
            digest: Some(hex(digest)).filter(|digest| !digest.is_empty()),
            admitted: status.admitted,
            lane: status.lane(),
            cancelling: status.cancelling,
            committing: status.committing,
            replacement_waits: status.replaced,
            failures,
            failures_dropped: status.failures_dropped,
            ..Task::default()
        };
        if self.spec.is_empty() {
            return Some(Task { details_dropped: true, due_ms: status.finished, ..task });
        }
        let read = Spec::read(&self.spec).and_then(|spec| Some((spec.payload(self.blob.into_vec())?, spec)));
        let Some((payload, spec)) = read else {
            return Some(Task { error: Some(damaged().0), ..task });
        };
        task.executor = spec.executor.to_owned();
        task.due_ms = status.due_ms().unwrap_or(spec.first_due_ms);
        task.first_due_ms = Some(spec.first_due_ms);
        task.expires_ms = spec.expires_ms();
        task.group = spec.group.map(str::to_owned);
        (task.key, task.idempotency_key) = (Some(spec.key), Some(spec.idempotency_key.to_string()));
        match payload {
            Payload::Param(param) => task.param = json(param).unwrap_or_default(),
            Payload::Member(member) => {
                task.param = member.decode().map(|message| message.task.param).unwrap_or_default();
                task.member = Some(member);
            }
        }
        Some(task)
    }
}

fn hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(bytes)
}

fn nonzero(number: u64) -> Option<u64> {
    (number > 0).then_some(number)
}
