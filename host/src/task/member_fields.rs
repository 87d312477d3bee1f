//! Finding the fields of a member's JSON object, also where a producer has spelt their names in its own way.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Executor,
    Param,
    TaskId,
    Group,
    Expires,
    Traceparent,
    TriggerTime,
    UniqueKey,
    Topic,
}

/// Each field, in the order of [`Field`], with its name and then the other spellings that are recognized in any case.
const SPELLINGS: [(Field, &[&str]); 9] = [
    (Field::Executor, &["triggerExecutor", "trigger_executor", "trigger-executor"]),
    (Field::Param, &["param", "params"]),
    (Field::TaskId, &["taskId", "task_id", "task-id"]),
    (Field::Group, &["group"]),
    (Field::Expires, &["expires"]),
    (Field::Traceparent, &["traceparent", "trace_parent", "trace-parent"]),
    (Field::TriggerTime, &["triggerTime", "trigger_time", "trigger-time"]),
    (Field::UniqueKey, &["uniqueKey", "unique_key", "unique-key"]),
    (Field::Topic, &["topic"]),
];

impl Field {
    pub fn name(self) -> &'static str {
        SPELLINGS[self as usize].1[0]
    }
}

/// A field under another spelling than its name.
pub(super) struct Respelt<'a> {
    pub field: Field,
    pub spelling: String,
    pub value: &'a RawValue,
}

/// The values as they were written.
#[derive(Default)]
pub(super) struct Fields<'a> {
    values: [Option<&'a RawValue>; SPELLINGS.len()],
    /// Empty for the usual member, which so costs no allocation.
    pub respelt: Vec<Respelt<'a>>,
    /// A field whose name occurs twice.
    pub repeated: Option<Field>,
}

impl<'a> Fields<'a> {
    /// After an error, the fields that came before it have been read.
    pub fn read(&mut self, json: &'a str) -> serde_json::Result<()> {
        let mut deserializer = serde_json::Deserializer::from_str(json);
        deserializer.deserialize_map(self)?;
        deserializer.end()
    }

    /// The value under the field's own name, which may be `null`.
    pub fn get(&self, field: Field) -> Option<&'a RawValue> {
        self.values[field as usize]
    }

    pub fn other_spellings(&self, field: Field) -> impl Iterator<Item = &Respelt<'a>> {
        self.respelt.iter().filter(move |respelt| respelt.field == field)
    }
}

/// More than any producer has, and few enough that a member of megabytes cannot make the list large.
const MOST_RESPELT: usize = 32;

impl<'a> Visitor<'a> for &mut Fields<'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key()? {
            match name {
                Name::Exact(field) => {
                    if self.values[field as usize].replace(map.next_value()?).is_some() {
                        self.repeated = Some(field);
                    }
                }
                Name::Respelt(field, spelling) if self.respelt.len() < MOST_RESPELT => {
                    self.respelt.push(Respelt { field, spelling, value: map.next_value()? });
                }
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

enum Name {
    Exact(Field),
    Respelt(Field, String),
    /// A field of the producer's own.
    Other,
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_identifier(NameVisitor)
    }
}

struct NameVisitor;

impl Visitor<'_> for NameVisitor {
    type Value = Name;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the name of a field")
    }

    #[inline]
    fn visit_str<E>(self, name: &str) -> Result<Name, E> {
        if let Some((field, _)) = SPELLINGS.iter().find(|(_, spellings)| spellings[0] == name) {
            return Ok(Name::Exact(*field));
        }
        let found = SPELLINGS.iter().find(|(_, all)| all.iter().any(|spelling| spelling.eq_ignore_ascii_case(name)));
        Ok(found.map_or(Name::Other, |(field, _)| Name::Respelt(*field, name.to_owned())))
    }
}
