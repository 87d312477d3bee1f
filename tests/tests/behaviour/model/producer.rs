//! What producers and operators do, in Redis and in the model.

use ondue::{BulkChange, Filter};

use super::{Asked, EXECUTORS, Model, Modelled};
use crate::prelude::*;

impl Asked {
    pub(super) fn param(&self) -> Value {
        json!([self.tag, "x".repeat(if self.is_large { 5000 } else { 0 })])
    }

    fn expires(&self) -> Option<std::time::Duration> {
        self.expires_soon.map(|is_soon| if is_soon { ms(1) } else { 24 * 365 * 99 * HOUR })
    }

    pub(super) fn task(&self, id: u8) -> NewTask {
        let mut task = task(EXECUTORS[self.executor], self.param()).id(id.to_string()).due(When::AtMs(self.due));
        (task.group, task.expires) = (self.group.map(|group| group.to_string()), self.expires());
        task
    }
}

impl Model<'_> {
    pub(super) fn add(&mut self, id: u8, asked: Asked, replace: bool) {
        let mut task = asked.task(id);
        task.replace = replace;
        let taken_by = self.tasks.get(&id).map(|old| old.state).or(self.dropped.get(&id).copied());
        let expected = match taken_by {
            Some(state) if !replace => Addition::Exists(state),
            _ => self.put(id, asked),
        };
        assert_eq!(block_on(self.queue.add(task)).unwrap().outcome, expected);
    }

    /// Gives the id to a new task.
    pub(super) fn put(&mut self, id: u8, asked: Asked) -> Addition {
        let new = self.new_task(asked);
        if let Some(old) = self.tasks.get_mut(&id).filter(|old| old.state == State::Running) {
            old.replacement = Some(new.into());
            return Addition::Deferred;
        }
        let was_taken = self.tasks.insert(id, new).is_some() | self.dropped.remove(&id).is_some();
        if was_taken { Addition::Replaced } else { Addition::Created }
    }

    /// Members that are due together are taken in the order of their bytes, which here is the order of adding.
    pub(super) fn zadd(&mut self, id: u8, asked: Asked) {
        self.serial += 1;
        let (group, expires) = (asked.group, asked.expires().map(|after| format!("{}ms", after.as_millis())));
        let member = json!({
            "a": format!("{:05}", self.serial), "triggerExecutor": EXECUTORS[asked.executor], "taskId": id,
            "param": asked.param(), "group": group, "expires": expires,
        });
        let score = if asked.due < super::FAR { format!("1.{:03}", asked.due - 1000) } else { asked.due.to_string() };
        self.world.zadd(score, member.to_string());
        self.members.push((id, asked));
    }

    /// Checks the answer to a command by id against the state that the command should find.
    fn expect(&self, id: u8, answer: ondue::Result<Change>, changes: impl Fn(State) -> bool) -> Option<State> {
        let has_member = self.members.iter().any(|(other, _)| *other == id);
        let stored = self.tasks.get(&id).map(|task| task.state).or(self.dropped.get(&id).copied());
        let state = stored.or(has_member.then_some(State::Incoming));
        let answer = match answer.unwrap() {
            Change::Done { was, .. } => Change::Done { was, due_ms: 0 },
            answer => answer,
        };
        let expected = match state {
            None => Change::UnknownId,
            Some(was) if changes(was) => Change::Done { was, due_ms: 0 },
            Some(State::Running) => Change::AlreadyRunning,
            Some(State::Incoming | State::Scheduled) => Change::AlreadyScheduled,
            Some(state) => Change::AlreadyFinished { state },
        };
        assert_eq!(answer, expected);
        state.filter(|state| changes(*state))
    }

    pub(super) fn move_to(&mut self, id: u8, due: u64) {
        let answer = block_on(self.queue.move_to(&id.to_string(), When::AtMs(due)));
        match self.expect(id, answer, |state| matches!(state, State::Incoming | State::Scheduled)) {
            Some(State::Incoming) => {
                self.members.iter_mut().filter(|(other, _)| *other == id).for_each(|(_, asked)| asked.due = due);
            }
            Some(_) => {
                let task = self.tasks.get_mut(&id).unwrap();
                (task.asked.due, task.holds_group, task.lane) = (due, false, None);
                task.has_own_due = task.admitted || task.lost > 0;
            }
            None => {}
        }
    }

    pub(super) fn cancel(&mut self, id: u8) {
        let answer = block_on(self.queue.cancel(&id.to_string()));
        if self.expect(id, answer, |state| !state.is_finished()) == Some(State::Incoming) {
            let first = self.members.extract_if(.., |(other, _)| *other == id).min_by_key(|(_, asked)| asked.due);
            self.put(id, first.unwrap().1);
        }
        self.cancel_stored(id);
    }

    pub(super) fn cancel_stored(&mut self, id: u8) {
        match self.tasks.get_mut(&id) {
            Some(task) if task.state == State::Running => (task.cancelling, task.replacement) = (true, None),
            Some(task) if task.state == State::Scheduled => self.finish(id, State::Cancelled),
            _ => {}
        }
    }

    fn may_retry(task: &Modelled) -> bool {
        task.state.is_finished() || (task.state == State::Scheduled && task.attempts > 0)
    }

    pub(super) fn retry(&mut self, id: u8) {
        let (answer, may) =
            (block_on(self.queue.retry(&id.to_string())), self.tasks.get(&id).is_some_and(Self::may_retry));
        if self.expect(id, answer, |_| may).is_some() {
            self.reset(id);
        }
    }

    fn reset(&mut self, id: u8) {
        let task = self.tasks.get_mut(&id).unwrap();
        (task.state, task.attempts, task.lost, task.lane, task.admitted) = (State::Scheduled, 0, 0, None, true);
        self.learn_due_time(id);
    }

    /// For a due time that Redis's clock has set.
    pub(super) fn learn_due_time(&mut self, id: u8) {
        let task = self.tasks.get_mut(&id).unwrap();
        (task.asked.due, task.has_own_due) = (self.world.show(&id.to_string()).due_ms, true);
    }

    pub(super) fn delete(&mut self, id: u8) {
        let answer = block_on(self.queue.delete(&id.to_string()));
        match self.expect(id, answer, |state| state != State::Running) {
            Some(State::Incoming) => self.members.retain(|(other, _)| *other != id),
            Some(_) => _ = (self.tasks.remove(&id), self.dropped.remove(&id)),
            None => {}
        }
    }

    pub(super) fn bulk(&mut self, change: BulkChange, executor: usize, state: State) {
        let filter = Filter::default().executor(EXECUTORS[executor]).state(state);
        let progress = block_on(self.queue.change_matching(change, &filter, false, |_| ())).unwrap();
        let matched = self.tasks.iter().filter(|(_, task)| (task.asked.executor, task.state) == (executor, state));
        let changed = matched.clone().filter(|(_, task)| change == BulkChange::Delete || Self::may_retry(task));
        let changed: Vec<u8> = changed.map(|(id, _)| *id).collect();
        assert_eq!((progress.matched, progress.changed), (matched.count() as u64, changed.len() as u64));
        for id in changed {
            if change == BulkChange::Retry { self.reset(id) } else { _ = self.tasks.remove(&id) }
        }
    }

    pub(super) fn set_paused(&mut self, executor: usize, paused: bool) {
        let changes = if paused { self.paused.insert(executor) } else { self.paused.remove(&executor) };
        assert_eq!(block_on(self.queue.set_paused(EXECUTORS[executor], paused)), Ok(changes));
    }
}
