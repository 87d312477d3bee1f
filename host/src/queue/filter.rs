//! Choosing tasks for a listing or a bulk change.

use crate::task::member::Member;
use crate::task::{Invalid, State, Task};

/// Which tasks to take. Every part that is set must hold.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Any of these; all when empty.
    pub states: Vec<State>,
    pub executor: Option<String>,
    /// Text within the id, the group, the `param` or a member's message. `*` stands for any run of characters.
    pub pattern: Option<String>,
    /// Bounds on when a task finished, or for one that has not, on when it is due.
    pub since_ms: Option<u64>,
    pub until_ms: Option<u64>,
    /// The start of the digest of the component that made the last attempt.
    pub digest: Option<String>,
}

impl Filter {
    pub fn state(mut self, state: State) -> Self {
        self.states.push(state);
        self
    }

    pub fn executor(self, executor: impl Into<String>) -> Self {
        Self { executor: Some(executor.into()), ..self }
    }

    pub fn pattern(self, pattern: impl Into<String>) -> Self {
        Self { pattern: Some(pattern.into()), ..self }
    }

    pub fn digest(self, digest: impl Into<String>) -> Self {
        Self { digest: Some(digest.into()), ..self }
    }

    /// An empty or misspelt digest would match everything or nothing without a word.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        match &self.digest {
            Some(digest)
                if !(4..=64).contains(&digest.len()) || !digest.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
            {
                Err(Invalid(format!("{digest:?} is not a digest: give 4 to 64 of its first hex digits")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn takes(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    pub(super) fn matches(&self, task: &Task) -> bool {
        let time = task.finished_ms.unwrap_or(task.due_ms);
        self.takes(task.state)
            && self.executor.as_ref().is_none_or(|executor| *executor == task.executor)
            && (self.since_ms.unwrap_or(0)..=self.until_ms.unwrap_or(u64::MAX)).contains(&time)
            && self.digest.as_ref().is_none_or(|start| {
                task.digest.as_ref().is_some_and(|digest| digest.starts_with(&start.to_lowercase()))
            })
            && self.pattern.as_ref().is_none_or(|pattern| mentions(task, pattern))
    }
}

fn mentions(task: &Task, pattern: &str) -> bool {
    let within = |text: &str| {
        pattern.split('*').try_fold(text, |rest, part| Some(&rest[rest.find(part)? + part.len()..])).is_some()
    };
    let in_member = |member: &Member| match member.decode() {
        Ok(message) => within(&message.text) || message.unique_key.is_some_and(|key| within(&key)),
        Err(_) => within(&String::from_utf8_lossy(&member.bytes)),
    };
    within(&task.id)
        || task.group.as_deref().is_some_and(within)
        || within(task.param.get())
        || task.member.as_ref().is_some_and(in_member)
}
