//! What daemons do, in Redis and in the model.

use std::collections::BTreeMap;

use ondue::queue::claim::{Label, Want};
use ondue::queue::ending::{Commit, Ending, Failure, Verdict};
use ondue::queue::settle::{Refusal, Settlement};
use ondue::queue::upkeep::Trim;
use ondue::task::Key;
use ondue::task::effects::{Effects, FollowUp, StateValue, StreamMessage, Write};
use ondue::task::limits::Limits;

use super::steps::Outcome;
use super::{EXECUTORS, FAR, Lane, Model, Modelled};
use crate::prelude::*;

pub struct Attempt {
    id: u8,
    label: Label,
    executor: usize,
    token: String,
    /// How many tasks its claim took.
    claimed: usize,
    reserves_state: bool,
    /// By key, what Redis gave and what the model had.
    reads: BTreeMap<u8, (Option<StateValue>, Option<u64>)>,
}

fn limits(executor: usize) -> Limits {
    match EXECUTORS[executor] {
        "limited" => Limits { concurrency: Some(3), group_concurrency: 2, ..Limits::default() },
        "rated" => Limits { rate: Some("1/day".parse().unwrap()), ..Limits::default() },
        "once" => Limits { at_most_once: true, ..Limits::default() },
        _ => Limits::default(),
    }
}

impl Model<'_> {
    /// Takes in the due members, in the model alone. Returns how many of them were duplicates.
    fn model_intake(&mut self) -> usize {
        let mut due: Vec<_> = self.members.extract_if(.., |(_, asked)| asked.due < FAR).collect();
        due.sort_by_key(|(_, asked)| asked.due);
        let mut duplicates = 0;
        for (id, asked) in due {
            if self.tasks.contains_key(&id) || self.dropped.contains_key(&id) {
                duplicates += 1;
            } else {
                self.put(id, asked);
            }
        }
        duplicates
    }

    fn delete_duplicates(&mut self, duplicates: usize) {
        // A duplicate is cancelled under an id of its own, which the model has no place for.
        let cancelled = self.heard.lock().unwrap().extract_if(.., |(id, _)| id.len() > 1).collect::<Vec<_>>();
        assert_eq!(cancelled.len(), duplicates);
        for (id, _) in cancelled {
            assert!(matches!(block_on(self.queue.delete(&id)), Ok(Change::Done { was: State::Cancelled, .. })));
        }
    }

    /// Those that a claim with room for all would get.
    fn may_start(&self, executor: usize) -> Vec<u8> {
        let live = |task: &&Modelled| {
            task.asked.executor == executor && !(task.state == State::Scheduled && task.has_expired())
        };
        let others = || self.tasks.values().filter(live);
        let may = |task: &Modelled| {
            let is_earlier = |other: &Modelled| (other.asked.due, other.serial) < (task.asked.due, task.serial);
            if let Some(lane) = task.lane {
                let ahead = others()
                    .filter(|other| other.lane == task.lane && (other.state == State::Running || is_earlier(other)));
                return ahead.count() < if lane == Lane::Suspects { 4 } else { 1 };
            }
            let in_group = others().filter(|other| other.asked.group == task.asked.group);
            let ahead =
                in_group.filter(|other| other.holds_group || (other.state == State::Scheduled && is_earlier(other)));
            task.asked.group.is_none()
                || task.holds_group
                || ahead.count() < limits(executor).group_concurrency as usize
        };
        let due =
            self.tasks.iter().filter(|(_, task)| live(task) && task.state == State::Scheduled && task.asked.due < FAR);
        due.filter(|(_, task)| may(task)).map(|(id, _)| *id).collect()
    }

    pub(super) fn claim(&mut self, executor: usize, most: usize, with_intake: bool) {
        let mut members =
            if with_intake { block_on(self.queue.due_members(now_ms(), 99)).unwrap().members } else { Vec::new() };
        let duplicates = if with_intake { self.model_intake() } else { 0 };
        let (allowed, limits) = (self.may_start(executor), limits(executor));
        let running =
            self.tasks.values().filter(|task| (task.asked.executor, task.state) == (executor, State::Running));
        let room = match (limits.concurrency, limits.rate) {
            _ if self.paused.contains(&executor) => 0,
            (Some(concurrency), _) => most.min(concurrency as usize - running.count()),
            (_, Some(_)) => usize::from(!self.is_rate_spent),
            _ => most,
        };
        let mut claimed = 0;
        // A claim may stop short, so long as it says to ask again.
        for round in 0.. {
            assert!(round < 50, "the claims make no progress");
            let (token, most) = (Key::random().to_string(), most - claimed);
            let want =
                Want { executor: EXECUTORS[executor], token: &token, most, digest: b"d", limits: &limits, extra_ms: 0 };
            let claim =
                block_on(self.queue.take_and_claim(&std::mem::take(&mut members), &[want], HOUR)).unwrap().0.remove(0);
            assert_eq!(claim.start_by_ms.is_some(), limits.rate.is_some() && !claim.tasks.is_empty());
            let count = claim.tasks.len();
            for task in claim.tasks {
                let (label, opened) = task.open(&"q".into(), &"e".into());
                let (id, opened) = (label.id.parse().unwrap(), opened.unwrap());
                assert!(allowed.contains(&id), "{id} started, but only {allowed:?} may");
                let task = self.tasks.get_mut(&id).unwrap();
                (task.state, task.token, task.holds_group) =
                    (State::Running, token.clone(), task.asked.group.is_some());
                task.attempts += 1;
                let may_expire = task.asked.expires_soon.is_some() && !task.admitted && task.lost == 0;
                assert_eq!(
                    (opened.attempt.param, opened.attempt.number, opened.expires_ms.is_some(), opened.reserves_state),
                    (
                        task.asked.param().to_string(),
                        task.attempts,
                        may_expire,
                        matches!(task.lane, Some(Lane::Key(_)))
                    ),
                );
                let (token, reserves_state, reads) = (token.clone(), opened.reserves_state, BTreeMap::new());
                self.attempts.push(Attempt { id, label, executor, token, claimed: count, reserves_state, reads });
                self.is_rate_spent |= limits.rate.is_some();
            }
            claimed += count;
            if count == most || claim.is_limited || claim.next_ms.is_none_or(|next| next > now_ms() + 60_000) {
                break;
            }
        }
        assert_eq!(claimed, room.min(allowed.len()), "{allowed:?} may start");
        let in_no_line =
            allowed.iter().map(|id| &self.tasks[id]).filter(|task| task.asked.group.is_none() && task.lane.is_none());
        let due_times = |state| in_no_line.clone().filter(move |task| task.state == state).map(|task| task.asked.due);
        assert!(
            due_times(State::Running).max() <= due_times(State::Scheduled).min().or(Some(FAR)),
            "the earliest go first"
        );
        self.delete_duplicates(duplicates);
        // A claim makes dead those expired tasks that it comes to.
        let expired: Vec<u8> = self.heard.lock().unwrap().iter().map(|(id, _)| id.parse().unwrap()).collect();
        for id in expired {
            assert!(self.tasks[&id].has_expired() && self.tasks[&id].state == State::Scheduled);
            self.finish(id, State::Dead);
        }
    }

    pub(super) fn next_rate_slot(&mut self) {
        self.world.redis().run(("DEL", self.world.key("rates")));
        self.is_rate_spent = false;
    }

    pub(super) fn sweep(&mut self) {
        while block_on(self.queue.sweep(0)).unwrap() {}
        let expired = self.tasks.iter().filter(|(_, task)| task.state == State::Scheduled && task.has_expired());
        expired.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.finish(id, State::Dead));
    }

    pub(super) fn drop_history(&mut self) {
        let mut step = block_on(self.queue.trim(&Trim::default(), true)).unwrap();
        while step.has_more {
            step = block_on(self.queue.trim(&step, true)).unwrap();
        }
        let dropped = self.tasks.extract_if(.., |_, task| matches!(task.state, State::Done | State::Cancelled));
        self.dropped.extend(dropped.map(|(id, task)| (id, task.state)));
    }

    /// The task, if this attempt's token still holds it.
    fn held(&mut self, attempt: usize) -> Option<&mut Modelled> {
        let Attempt { id, token, .. } = &self.attempts[attempt];
        self.tasks.get_mut(id).filter(|task| task.token == *token)
    }

    pub(super) fn mark(&mut self, index: usize) {
        let Attempt { label, token, executor, .. } = &self.attempts[index];
        if limits(*executor).at_most_once {
            let marks = block_on(self.queue.mark_starts(&[(&label.id, token)])).unwrap();
            let marked = self.held(index).filter(|task| !task.cancelling).map(|task| task.is_marked = true);
            assert_eq!(marks, [marked.is_some()]);
        }
    }

    /// Since when a running task has been trying to commit, and its id, which together rank it.
    fn seniority(&self, id: u8) -> (u64, u8) {
        let task = self.world.show(&id.to_string());
        (if matches!(self.tasks[&id].lane, Some(Lane::Key(_))) { task.due_ms } else { task.started_ms.unwrap() }, id)
    }

    fn is_reserved_by_earlier(&self, executor: usize, key: u8, id: u8) -> bool {
        self.reservations.get(&(executor, key)).is_some_and(|holder| holder.1 != id && *holder < self.seniority(id))
    }

    pub(super) fn read(&mut self, index: usize, key: u8) {
        let is_held = self.held(index).is_some();
        let &Attempt { id, executor, reserves_state, ref label, ref token, ref reads, .. } = &self.attempts[index];
        if reads.contains_key(&key) {
            return;
        }
        let owner = reserves_state.then_some((&*label.id, token.as_str()));
        let read = block_on(self.queue.read_state(EXECUTORS[executor], &key.to_string(), owner)).unwrap();
        let value = self.state.get(&(executor, key)).copied();
        assert_eq!(read.as_ref().map(|read| read.value.parse().unwrap()), value);
        if is_held && reserves_state && !self.is_reserved_by_earlier(executor, key, id) {
            self.reservations.insert((executor, key), self.seniority(id));
        }
        self.attempts[index].reads.insert(key, (read, value));
    }

    fn ending(&self, attempt: &Attempt, outcome: &Outcome) -> Ending {
        let failure = Failure { error: "no".into(), logs: Vec::new() };
        let verdict = match outcome {
            Outcome::HandBack => return Ending::HandedBack { delay: None },
            Outcome::Expire => return Ending::Expired,
            Outcome::Fail => Verdict::Dead(failure),
            Outcome::Snooze => Verdict::Postponed { delay: Some(ms(0)) },
            Outcome::Retry { later } => Verdict::Retry { failure, delay: 24 * 365 * 90 * HOUR * u32::from(*later) },
            Outcome::Done { increments, publishes, follow_up } => {
                let message = || StreamMessage { stream: "out".into(), fields: vec![("text".into(), "x".into())] };
                let follow_ups = follow_up.iter().map(|(id, asked)| match asked {
                    Some(asked) => FollowUp::Schedule(asked.task(*id)),
                    None => FollowUp::Cancel(id.to_string()),
                });
                let effects = Effects {
                    reads: attempt.reads.iter().map(|(key, (read, _))| (key.to_string(), read.clone())).collect(),
                    writes: increments.iter().map(|key| (key.to_string(), Write::Increment(1))).collect(),
                    messages: publishes.then(message).into_iter().collect(),
                    follow_ups: follow_ups.collect(),
                    bytes: 0,
                };
                let allow_schedule = EXECUTORS.map(String::from).into();
                let commit =
                    (!effects.is_empty()).then(|| Commit { effects, allow_schedule, stream_max_len: None }.into());
                Verdict::Done { result: publishes.then(|| "1".into()), commit }
            }
        };
        Ending::Ran { started_ms: now_ms(), verdict, sql: None }
    }

    /// Why Redis should not record this outcome, and for which key.
    fn refusal(&mut self, index: usize, outcome: &Outcome) -> Option<(Refusal, u8)> {
        let Some(task) = self.held(index) else { return Some((Refusal::Lost, 0)) };
        let (false, Outcome::Done { increments, .. }) = (task.cancelling, outcome) else { return None };
        let &Attempt { id, executor, ref reads, .. } = &self.attempts[index];
        let stale = reads.iter().find(|(key, (_, value))| self.state.get(&(executor, **key)) != value.as_ref());
        let reserved = increments.filter(|key| self.is_reserved_by_earlier(executor, *key, id));
        let reserved =
            reserved.map(|key| (if reads.contains_key(&key) { Refusal::Conflict } else { Refusal::Reserved }, key));
        stale.map(|(key, _)| (Refusal::Conflict, *key)).or(reserved)
    }

    fn send(&self, index: usize, ending: &Ending) -> Option<(Refusal, u8)> {
        let Attempt { executor, token, label, claimed, .. } = &self.attempts[index];
        let settlement = Settlement {
            executor: EXECUTORS[*executor],
            token,
            claimed: *claimed,
            cannot_wait: false,
            endings: vec![(label, ending)],
        };
        let mut rejections = block_on(self.queue.settle(Key::random(), &[settlement])).unwrap().rejections;
        rejections.pop().map(|rejection| (rejection.kind, rejection.detail.parse().unwrap_or(0)))
    }

    pub(super) fn settle(&mut self, index: usize, outcome: Outcome) {
        let (id, executor) = (self.attempts[index].id, self.attempts[index].executor);
        let refusal = self.refusal(index, &outcome);
        assert_eq!(self.send(index, &self.ending(&self.attempts[index], &outcome)), refusal);
        match refusal {
            Some((Refusal::Reserved, _)) => return,
            Some((Refusal::Conflict, key)) => {
                let verdict = Verdict::Conflict { key: key.to_string() };
                assert_eq!(self.send(index, &Ending::Ran { started_ms: now_ms(), verdict, sql: None }), None);
                self.end_attempt(id, true, |task| {
                    (task.attempts, task.lane) = (task.attempts - 1, Some(Lane::Key(key)));
                    (State::Scheduled, true)
                });
            }
            Some(_) => {}
            None => {
                let (commits, was_replaced) = (!self.tasks[&id].cancelling, self.tasks[&id].replacement.is_some());
                self.end_attempt(id, !matches!(outcome, Outcome::HandBack | Outcome::Expire), |task| {
                    task.conclude(&outcome)
                });
                if let (true, Outcome::Done { increments, publishes, follow_up }) = (commits, outcome) {
                    if let Some(key) = increments {
                        *self.state.entry((executor, key)).or_default() += 1;
                        self.reservations.remove(&(executor, key));
                    }
                    self.published += usize::from(publishes);
                    match follow_up.filter(|(other, _)| !(was_replaced && *other == id)) {
                        Some((other, Some(asked))) => _ = self.put(other, asked),
                        Some((other, None)) => self.cancel_stored(other),
                        None => {}
                    }
                }
            }
        }
        self.attempts.remove(index);
    }

    pub(super) fn lose_lease(&mut self, index: usize) {
        let (token, marks_starts) =
            (self.attempts[index].token.clone(), limits(self.attempts[index].executor).at_most_once);
        self.world.redis().run(("ZADD", self.world.key("leases"), "XX", 1, &token));
        block_on(self.queue.reap(2)).unwrap();
        assert_eq!(block_on(self.queue.renew(&[token.as_str().into()], HOUR)).unwrap(), [token.as_str()]);
        let held: Vec<u8> = self.tasks.iter().filter(|(_, task)| task.token == token).map(|(id, _)| *id).collect();
        for id in held {
            let task = self.tasks.get_mut(&id).unwrap();
            if marks_starts && !task.is_marked {
                self.end_attempt(id, false, |task| task.conclude(&Outcome::HandBack));
                continue;
            }
            task.lost += 1;
            // It may have started, so a cancel does not give its attempt back. But it is not known to be admitted.
            task.attempts += u32::from(task.cancelling);
            self.end_attempt(id, false, |task| {
                if task.is_marked || task.lost >= 5 {
                    return (State::Dead, false);
                }
                (task.attempts, task.lane) = (task.attempts - 1, task.usual_lane().or(task.lane));
                (State::Scheduled, false)
            });
        }
    }

    /// `conclude` returns the next state, and whether Redis's clock has set the next due time.
    fn end_attempt(&mut self, id: u8, has_run: bool, conclude: impl FnOnce(&mut Modelled) -> (State, bool)) {
        self.reservations.retain(|_, (_, holder)| *holder != id);
        let task = self.tasks.get_mut(&id).unwrap();
        task.admitted |= has_run;
        let (state, has_new_due) = if std::mem::take(&mut task.cancelling) {
            task.attempts -= u32::from(!has_run);
            (State::Cancelled, false)
        } else {
            conclude(task)
        };
        (task.state, task.token, task.is_marked) = (state, String::new(), false);
        let replacement = task.replacement.take();
        if state.is_finished() {
            self.finish(id, state);
        }
        match replacement {
            Some(replacement) => _ = self.tasks.insert(id, *replacement),
            None if has_new_due => self.learn_due_time(id),
            None => {}
        }
    }
}

impl Modelled {
    fn usual_lane(&self) -> Option<Lane> {
        (self.lost >= 3).then_some(Lane::Suspects)
    }

    fn conclude(&mut self, outcome: &Outcome) -> (State, bool) {
        self.attempts -= u32::from(matches!(outcome, Outcome::Snooze | Outcome::HandBack | Outcome::Expire));
        match outcome {
            Outcome::Done { .. } => (State::Done, false),
            Outcome::Fail | Outcome::Expire => (State::Dead, false),
            Outcome::Retry { .. } | Outcome::Snooze => {
                self.lane = self.usual_lane();
                (State::Scheduled, true)
            }
            Outcome::HandBack => {
                self.holds_group &= self.admitted || self.lost > 0 || self.has_own_due;
                (State::Scheduled, false)
            }
        }
    }
}
