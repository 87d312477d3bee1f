//! Members that are still in the producers' set: changing one by its `taskId`, and sampling them for mistakes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::pages::{Entry, PageRequest};
use super::script::{Due, script};
use super::{Queue, Result, record};
use crate::task::member::{Member, Oddity};
use crate::task::time::{MILLIS_FROM, epoch_to_ms};
use crate::task::{Key, State, Task, When};

/// From each end of the set. The members that are due last are usually those that producers wrote last.
const MEMBERS_SAMPLED: usize = 500;

#[derive(Clone, Copy)]
pub(super) enum MemberChange {
    Cancel,
    Move(When),
    Delete,
}

#[derive(Serialize, Default)]
struct Request<'a> {
    member: usize,
    millis_from: f64,
    #[serde(flatten)]
    move_to: Option<Due>,
    #[serde(flatten)]
    keep_as: Option<Cancelled<'a>>,
}

#[derive(Serialize)]
struct Cancelled<'a> {
    id: &'a str,
    header: usize,
    due: u64,
}

pub(super) fn incoming_task((score, bytes): &Entry) -> Task {
    let member = Member { bytes: bytes.to_vec(), score: *score };
    let task = Task { state: State::Incoming, due_ms: epoch_to_ms(*score), ..Task::default() };
    let task = match member.decode().map(|message| message.task) {
        Ok(new) => {
            Task { id: new.id.unwrap_or_default(), executor: new.executor, param: new.param, group: new.group, ..task }
        }
        Err(error) => Task { id: member.unrunnable_task().id.unwrap_or_default(), error: Some(error.0), ..task },
    };
    Task { member: Some(member), ..task }
}

impl Queue {
    /// Changes every member with this id, since any that stayed would become the task. Returns the due time of the
    /// first, or `None` if there was none.
    pub(super) async fn change_members(&self, id: &str, change: MemberChange) -> Result<Option<u64>> {
        let mut due_ms = None;
        for task in self.find_members(id).await? {
            let Some(member) = &task.member else { continue };
            let new = member.decode().map_or_else(|_| member.unrunnable_task(), |message| message.task);
            let header = record::header(&new, Key::next(), member.bytes.len(), Some(member.score));
            let mut call = script!(Drain, "change_member").with_receipt().durable();
            call.executor(&task.executor);
            let mut request =
                Request { member: call.bytes(&member.bytes), millis_from: MILLIS_FROM, ..Request::default() };
            match change {
                MemberChange::Cancel => {
                    request.keep_as = Some(Cancelled { id, header: call.bytes(&header), due: task.due_ms });
                }
                MemberChange::Move(when) => request.move_to = Some(when.into()),
                MemberChange::Delete => {}
            }
            let (was_there, moved_to): (bool, u64) = call.send(self, &request).await?;
            due_ms = due_ms.or(was_there.then_some(if request.move_to.is_some() { moved_to } else { task.due_ms }));
        }
        Ok(due_ms)
    }

    /// A sentence for each kind of oddity, such as a field `task_id`, in a sample of the producers' set.
    #[doc(hidden)]
    pub async fn member_warnings(&self) -> Result<Vec<String>> {
        let mut sample = BTreeSet::new();
        for from_the_end in [false, true] {
            let request = PageRequest { index: None, after: None, most: MEMBERS_SAMPLED };
            let page = self.pages(&[request], from_the_end, &[]).await?.remove(0);
            sample.extend(page.entries.into_iter().map(|(_, bytes)| bytes.into_vec()));
        }
        let (sampled, mut counts) = (sample.len(), BTreeMap::<Oddity, usize>::new());
        for message in sample.into_iter().filter_map(|bytes| Member { bytes, score: 0.0 }.decode().ok()) {
            for oddity in BTreeSet::from_iter(message.oddities) {
                *counts.entry(oddity).or_default() += 1;
            }
        }
        let sentence = |(oddity, count)| {
            let have = if count == 1 { "has" } else { "have" };
            format!("{count} of {sampled} sampled members {have} {oddity}")
        };
        Ok(counts.into_iter().map(sentence).collect())
    }

    pub(super) async fn has_member(&self, member: &Member) -> Result<bool> {
        let (score,): (Option<f64>,) = self.query(redis::pipe().zscore(&self.keys.incoming, &member.bytes)).await?;
        Ok(score.is_some())
    }
}
