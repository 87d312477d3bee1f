//! Members that are still in the producers' set: changing one by its `taskId`, and sampling them for mistakes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::pages::{Entry, PageRequest};
use super::script::{Call, Due, script};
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

/// As `member` in `lua/modules/changes.lua` takes it.
#[derive(Serialize, Default)]
pub(super) struct Request<'a> {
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

/// A member that has the id which a change names.
pub(super) struct Found {
    task: Task,
    member: Member,
    /// For the cancelled task that it may become.
    header: Vec<u8>,
}

impl Found {
    pub fn request<'a>(&'a self, change: MemberChange, call: &mut Call<'a>) -> Request<'a> {
        call.executor(&self.task.executor);
        let request =
            Request { member: call.bytes(&self.member.bytes), millis_from: MILLIS_FROM, ..Request::default() };
        match change {
            MemberChange::Cancel => {
                let kept = Cancelled { id: &self.task.id, header: call.bytes(&self.header), due: self.task.due_ms };
                Request { keep_as: Some(kept), ..request }
            }
            MemberChange::Move(when) => Request { move_to: Some(when.into()), ..request },
            MemberChange::Delete => request,
        }
    }
}

impl Queue {
    pub(super) async fn members_to_change(&self, id: &str) -> Result<Vec<Found>> {
        let found = |mut task: Task| {
            let member = task.member.take()?;
            let new = member.decode().map_or_else(|_| member.unrunnable_task(), |message| message.task);
            let header = record::header(&new, Key::next(), member.bytes.len(), Some(member.score));
            Some(Found { task, member, header })
        };
        Ok(self.find_members(id).await?.into_iter().filter_map(found).collect())
    }

    /// Changes every member with this id, since any that stayed would become the task. Returns the due time of the
    /// first, or `None` if there was none.
    pub(super) async fn change_members(&self, id: &str, change: MemberChange) -> Result<Option<u64>> {
        let mut due_ms = None;
        for found in self.members_to_change(id).await? {
            let mut call = script!(Drain, "change_member").with_receipt().durable();
            let request = found.request(change, &mut call);
            let (was_there, moved_to): (bool, u64) = call.send(self, &request).await?;
            due_ms =
                due_ms.or(was_there.then_some(if request.move_to.is_some() { moved_to } else { found.task.due_ms }));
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
