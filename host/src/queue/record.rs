//! The stored form of a task, as docs/storage.md lays it out. Rust writes specs and Lua writes statuses.

use bytes::{Buf, BufMut};
use serde::Deserialize;
use serde_bytes::ByteBuf;

use crate::task::member::Member;
use crate::task::time::millis;
use crate::task::{Failure, Invalid, Key, NewTask, State, Task};

const HAS_OPTIONS: u8 = 1;
const IS_MEMBER: u8 = 2;
const HAS_TRACEPARENT: u8 = 4;

/// A large payload is stored apart, so that a batch of specs can be read without knowing their sizes. From about this
/// size on, an entry of its own costs Redis less than passing it through Lua.
pub(super) fn is_blob(payload_bytes: usize) -> bool {
    payload_bytes > 2048
}

/// A spec up to its payload, without the due time, which a script puts in front.
/// With a `score`, the payload is the member that had it; without, the `param`.
pub(super) fn head(task: &NewTask, key: Key, payload_bytes: usize, score: Option<f64>) -> Vec<u8> {
    let blob_bytes = if is_blob(payload_bytes) { payload_bytes } else { 0 };
    let has_options = task.group.is_some() || task.expires.is_some() || blob_bytes > 0;
    let flag = |set: bool, flag: u8| if set { flag } else { 0 };

    let mut head = Vec::with_capacity(128 + if score.is_some() { 0 } else { payload_bytes - blob_bytes });
    head.put_u8(
        flag(has_options, HAS_OPTIONS)
            | flag(score.is_some(), IS_MEMBER)
            | flag(task.traceparent.is_some(), HAS_TRACEPARENT),
    );
    head.put_slice(&key.0);
    put_text(&mut head, 1, &task.executor);
    if has_options {
        head.put_uint(task.expires.map_or(0, millis), 6);
        head.put_uint(blob_bytes as u64, 4);
        put_text(&mut head, 2, task.group.as_deref().unwrap_or_default());
    }
    if let Some(score) = score {
        head.put_f64(score);
    }
    if let Some(traceparent) = &task.traceparent {
        put_text(&mut head, 1, traceparent);
    }
    head
}

fn put_text(head: &mut Vec<u8>, length_bytes: usize, text: &str) {
    head.put_uint(text.len() as u64, length_bytes);
    head.put_slice(text.as_bytes());
}

fn get_text<'a>(bytes: &mut &'a [u8], length_bytes: usize) -> Option<&'a str> {
    let length = bytes.try_get_uint(length_bytes).ok()?;
    str::from_utf8(bytes.split_off(..length as usize)?).ok()
}

pub(super) struct Spec<'a> {
    pub first_due_ms: u64,
    pub key: Key,
    pub executor: &'a str,
    pub expires_ms: Option<u64>,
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
        Some(Self {
            first_due_ms,
            key,
            executor,
            expires_ms: nonzero(expires_ms),
            group: Some(group).filter(|group| !group.is_empty()),
            traceparent,
            blob_bytes,
            score,
            inline: bytes,
        })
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

/// The fields are in the order of `pack_status` in `lua/shared/record.lua`.
#[derive(Debug, Default, Deserialize)]
pub(super) struct Status {
    pub state: State,
    _token: String,
    pub attempts: u32,
    pub lost: u32,
    pub conflicts: u32,
    pub due_ms: u64,
    pub started_ms: u64,
    pub finished_ms: u64,
    pub digest: ByteBuf,
    _size: u64,
    _lane: ByteBuf,
    _holds: bool,
    pub ran: bool,
    pub cancelling: bool,
    pub replaced: bool,
    _annexed: bool,
    pub error: ByteBuf,
}

impl Status {
    /// A task that only waits for its first attempt has none.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() { Some(Self::default()) } else { rmp_serde::from_slice(bytes).ok() }
    }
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
        if self.spec.is_empty() {
            return None;
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let json = |text: String| serde_json::value::RawValue::from_string(text).ok();
        let status = Status::read(&self.status).unwrap_or_default();
        let failures: Vec<(u64, u32, ByteBuf, String, Vec<String>)> =
            rmp_serde::from_slice(&self.failures).unwrap_or_default();
        let mut task = Task {
            id: id.to_owned(),
            state: status.state,
            result: Some(&self.result).filter(|result| !result.is_empty()).and_then(|result| json(text(result))),
            error: Some(text(&status.error)).filter(|error| !error.is_empty()),
            attempts: status.attempts,
            lost_leases: status.lost,
            started_ms: nonzero(status.started_ms),
            finished_ms: nonzero(status.finished_ms),
            digest: Some(hex(&status.digest)).filter(|digest| !digest.is_empty()),
            admitted: status.ran,
            cancelling: status.cancelling,
            replacement_waits: status.replaced,
            failures: failures
                .into_iter()
                .map(|(at_ms, attempt, digest, error, logs)| Failure {
                    at_ms,
                    attempt,
                    digest: hex(&digest),
                    error,
                    logs,
                })
                .collect(),
            ..Task::default()
        };
        let read = Spec::read(&self.spec).and_then(|spec| Some((spec.payload(self.blob.into_vec())?, spec)));
        let Some((payload, spec)) = read else {
            return Some(Task { error: Some(damaged().0), ..task });
        };
        task.executor = spec.executor.to_owned();
        task.due_ms = nonzero(status.due_ms).unwrap_or(spec.first_due_ms);
        task.first_due_ms = Some(spec.first_due_ms);
        task.expires_ms = spec.expires_ms.map(|after| spec.first_due_ms + after);
        task.group = spec.group.map(str::to_owned);
        task.idempotency_key = Some(spec.key.to_string());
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

pub(super) fn nonzero(number: u64) -> Option<u64> {
    (number > 0).then_some(number)
}
