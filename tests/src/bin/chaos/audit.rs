//! The ledger of a campaign with a database: what the producers ordered, against the rows, Redis and the witness.

use std::collections::HashMap;
use std::time::Instant;

use ondue::{State, Task};
use ondue_tests::{block_on, ms, now_ms};

use crate::faults::{Fault, Stage, Topology};
use crate::orders::{COUNTERS, FOLLOW_UP_MS, Order, Sequel, Work, follow_up_name, name_in};

/// All that is known of one name after the campaign.
#[derive(Debug, Default)]
struct Facts {
    /// Its rows in the outbox were committed: the add, and the cancel.
    ordered: bool,
    cancel_ordered: bool,
    first_run_ms: Option<u64>,
    changes: usize,
    messages: usize,
    tasks: Vec<Task>,
}

/// Which tasks Redis may rightly have no record of.
#[derive(Clone, Copy, PartialEq)]
enum Forgets {
    Nothing,
    /// At `maxmemory` it drops done and cancelled tasks. It still counts those that are done.
    History,
    /// A failover may undo an add that was not yet acknowledged, even if the task has run by then.
    UnacknowledgedAdds,
}

impl Facts {
    /// For a task that the history has dropped, the state that its rows imply.
    fn state(&self, forgets: Forgets, is_cancel_sent: bool) -> Option<State> {
        let implied = if self.changes > 0 { Some(State::Done) } else { is_cancel_sent.then_some(State::Cancelled) };
        self.tasks.first().map(|task| task.state).or(implied.filter(|_| forgets == Forgets::History))
    }
}

pub struct Audit {
    pub violations: Vec<String>,
    pub summary: String,
    /// The orders and facts behind the violations.
    pub evidence: String,
}

pub fn audit(stage: &mut Stage, plan: &[Fault], orders: &[Order]) -> Audit {
    let (mut violations, retried) = drain(stage, orders);
    violations.extend(stage.broken_daemons());
    let (facts, nothing, mut evidence) = (gather(stage), Facts::default(), String::new());
    let facts_of = |name: &str| facts.get(name).unwrap_or(&nothing);
    let forgets = match stage.topology {
        Topology::Standalone if plan.contains(&Fault::FillMemory) => Forgets::History,
        Topology::Standalone => Forgets::Nothing,
        Topology::Sentinel | Topology::Cluster => Forgets::UnacknowledgedAdds,
    };
    for order in orders {
        let (own, next) = (facts_of(&order.name), facts_of(&follow_up_name(&order.name)));
        if let Err(violation) = judge(order, own, next, forgets) {
            violations.push(format!("{} {violation}", order.name));
            evidence += &format!("{violation}\n{order:?}\n{own:?}\nits follow-up: {next:?}\n\n");
        }
    }

    let state = |key: &str| {
        let count: Option<usize> =
            stage.world.redis().call(("HGET", stage.world.key("state"), format!("probe\0{key}")));
        count.unwrap_or(0)
    };
    let counted = [
        (Work::Increments, state("increments")),
        (Work::ReadsState, (0..COUNTERS).map(|counter| state(&format!("read-{counter}"))).sum()),
    ];
    for (work, count) in counted {
        let of_work = orders.iter().filter(|order| order.work == work);
        let messages: usize = of_work.map(|order| facts_of(&order.name).messages).sum();
        violations.extend((count != messages).then(|| format!("{work:?}: the state says {count}, not {messages}")));
    }
    let [weights, totals] =
        ["SELECT SUM(weight) FROM changes", "SELECT SUM(total) FROM totals"].map(|sum| stage.shop().db.value(sum));
    violations.extend((weights != totals).then(|| format!("the totals grew by {totals}, not {weights}")));

    // This finds a task that was cancelled after its SQL had committed, even if the history has dropped it.
    let done = stage.world.stats().counts.done;
    let implied = facts.values().filter(|facts| facts.state(forgets, false) == Some(State::Done)).count() as u64;
    violations.extend((done != implied).then(|| format!("Redis counts {done} tasks as done, not {implied}")));

    let is_cancelled = |order: &&Order| {
        let own = facts_of(&order.name);
        own.state(forgets, order.cancelled || (own.ordered && own.cancel_ordered)) == Some(State::Cancelled)
    };
    let summary = format!(
        "{} added directly and {} through the outbox, {} committed, {} cancelled, {} attempts seen, \
         {retried} dead and retried, {} replies to COMMIT lost",
        orders.iter().filter(|order| order.acknowledged).count(),
        facts.values().filter(|facts| facts.ordered).count(),
        stage.shop().changes(),
        orders.iter().filter(is_cancelled).count(),
        stage.witness.seen().requests.len(),
        stage.shop().commit_replies_lost(),
    );
    Audit { violations, summary, evidence }
}

/// Waits until nothing more will run. Five lost leases rightly make a task dead, but then its SQL must not have
/// committed, and a retry must finish it. Returns the violations of that, and the number of retries.
fn drain(stage: &Stage, orders: &[Order]) -> (Vec<String>, usize) {
    let (queue, db) = (stage.client(), &stage.shop().db);
    let is_meant_to_fail = |name: &str| orders.iter().any(|order| order.name == name && order.work == Work::Fails);
    let (mut violations, mut retried) = (Vec::new(), 0);
    loop {
        violations.extend(wait_until_idle(stage).err());
        let retried_before = retried;
        for task in stage.world.list(State::Dead) {
            let Some(name) = name_in(task.param.get()).filter(|name| !is_meant_to_fail(name)) else { continue };
            if db.value(&format!("SELECT COUNT(*) FROM changes WHERE name = '{name}'")) != "0" {
                violations.push(format!("{name} was dead, and its SQL had committed: {task:?}"));
            } else if task.lost_leases < 5 {
                violations.push(format!("{name} was dead through no fault of its own: {task:?}"));
            }
            block_on(queue.retry(&task.id)).unwrap();
            retried += 1;
        }
        if retried == retried_before || !violations.is_empty() {
            return (violations, retried);
        }
    }
}

/// Gives up when nothing has changed for longer than any lease or backoff.
fn wait_until_idle(stage: &Stage) -> Result<(), String> {
    let (mut last, mut changed) = (String::new(), Instant::now());
    loop {
        let rows = stage.shop().db.value("SELECT COUNT(*) FROM ondue_outbox");
        let counts = stage.world.wait_for_counts(|_| true);
        let is_far = |task: &&Task| task.due_ms > now_ms() + 3_600_000;
        let far = || stage.world.list(State::Scheduled).iter().filter(is_far).count() as u64;
        if rows == "0" && counts.incoming + counts.running == 0 && counts.scheduled == far() {
            return Ok(());
        }
        let progress = format!("{rows} rows in the outbox, and {counts:?}");
        if progress != last {
            (last, changed) = (progress, Instant::now());
        }
        require(changed.elapsed() < ms(45_000), &format!("the queue is stuck with {last}"))?;
        std::thread::sleep(ms(200));
    }
}

fn gather(stage: &Stage) -> HashMap<String, Facts> {
    let mut facts = HashMap::<String, Facts>::new();
    let names = |table: &str| stage.shop().db.rows(&format!("SELECT name FROM {table}")).concat().into_iter();
    names("orders").for_each(|name| facts.entry(name).or_default().ordered = true);
    names("cancels").for_each(|name| facts.entry(name).or_default().cancel_ordered = true);
    names("changes").for_each(|name| facts.entry(name).or_default().changes += 1);
    stage.world.published("changed").into_iter().for_each(|name| facts.entry(name).or_default().messages += 1);
    for request in &stage.witness.seen().requests {
        facts.entry(request.text()).or_default().first_run_ms.get_or_insert(request.at_ms);
    }
    for state in [State::Scheduled, State::Running, State::Done, State::Dead, State::Cancelled] {
        for task in stage.world.list(state) {
            let name = name_in(task.param.get()).unwrap_or_else(|| panic!("no producer added {task:?}"));
            facts.entry(name).or_default().tasks.push(task);
        }
    }
    facts
}

fn require(holds: bool, violation: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(violation.into()) }
}

/// `own` are the facts of the order's task, and `next` those of its follow-up.
fn judge(order: &Order, own: &Facts, next: &Facts, forgets: Forgets) -> Result<(), String> {
    for (facts, due_ms) in [(own, order.due_ms), (next, own.first_run_ms.unwrap_or(0) + FOLLOW_UP_MS)] {
        require(facts.changes <= 1, "doubled its SQL")?;
        require(facts.messages <= 1, "doubled its effects")?;
        require(facts.tasks.len() <= 1, "became two tasks")?;
        require(facts.first_run_ms.is_none_or(|ran_ms| ran_ms >= due_ms), "ran early")?;
    }
    require(next.changes <= own.changes, "had a follow-up, though its SQL did not commit")?;
    if order.in_outbox && !own.ordered {
        return require(own.tasks.is_empty() && own.first_run_ms.is_none(), "was added, though it was rolled back");
    }
    let is_cancel_sent = order.sequel.cancels() && (own.cancel_ordered || !order.in_outbox);
    let Some(state) = own.state(forgets, is_cancel_sent) else {
        require(!own.ordered && !order.acknowledged, "was lost")?;
        let may_have_run = forgets == Forgets::UnacknowledgedAdds;
        require(own.changes == 0 || may_have_run, "is unknown to Redis, and its SQL committed")?;
        return require(own.messages == 0 && next.tasks.is_empty(), "is unknown to Redis, and had effects");
    };

    let is_done = state == State::Done;
    require(own.changes == usize::from(is_done), &format!("is {state:?} with {} changes", own.changes))?;
    require(own.messages == usize::from(is_done && order.work.publishes()), "has effects that disagree with its SQL")?;
    let follow_up = if is_done && order.work == Work::FollowsUp { (Some(State::Done), 1) } else { (None, 0) };
    require((next.state(forgets, false), next.changes) == follow_up, "has a follow-up that disagrees with its SQL")?;

    let is_cancel_sure = order.cancelled || (own.cancel_ordered && order.sequel == Sequel::CancelAhead);
    match state {
        State::Cancelled => require(is_cancel_sent, "was cancelled unasked"),
        _ if is_cancel_sure => Err(format!("is {state:?} in spite of its cancel")),
        State::Done => require(order.work != Work::Fails, "is done, though it failed"),
        State::Dead => require(order.work == Work::Fails, "is dead"),
        _ => require(order.sequel == Sequel::CancelAhead, &format!("is still {state:?}")),
    }
}
