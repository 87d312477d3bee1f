//! The tasks of a campaign with a database, and the producers that add them, directly and through the outbox.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ondue::{Change, Queue, When};
use ondue_tests::databases::{Kind, Session};
use ondue_tests::world::probe;
use ondue_tests::{block_on, ms, now_ms};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::faults::Stage;
use crate::shop::TOTALS;

pub const FOLLOW_UP_MS: u64 = 100;
/// The state keys that tasks read and then write.
pub const COUNTERS: usize = 4;
/// Longer than any campaign.
const FAR_MS: u64 = 24 * 3_600_000;
/// The rows of `totals` that are locked in pairs. With a single pair, a backlog spends most of its time in deadlocks.
const PAIRED: usize = 16;
const BATCH: usize = 6;

/// What a task does besides changing its rows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Nothing,
    Increments,
    ReadsState,
    FollowsUp,
    /// Its first attempt changes the rows too, and must be rolled back.
    RetriesOnce,
    /// It changes the rows and then fails for good.
    Fails,
    /// It locks two rows, which others lock in the other order.
    Deadlocks,
}

impl Work {
    pub fn publishes(self) -> bool {
        matches!(self, Self::Increments | Self::ReadsState | Self::FollowsUp | Self::RetriesOnce)
    }
}

/// What its producer does after the add.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sequel {
    Nothing,
    /// It is not due for a day, so only a cancel that overtook its add could miss it.
    CancelAhead,
    /// The cancel comes at about the time of its run.
    CancelLate,
    /// It is not due for a day, and the next row of the outbox brings it forward.
    Move,
}

impl Sequel {
    pub fn cancels(self) -> bool {
        matches!(self, Self::CancelAhead | Self::CancelLate)
    }
}

#[derive(Debug, Clone)]
pub struct Order {
    /// It is in the task's `param`, and is its id if it has one.
    pub name: String,
    pub has_id: bool,
    pub work: Work,
    pub sequel: Sequel,
    pub in_outbox: bool,
    /// It may not start before this.
    pub due_ms: u64,
    /// A direct add was acknowledged. Of the outbox, the tables `orders` and `cancels` tell what was committed.
    pub acknowledged: bool,
    /// A direct cancel answered that it had cancelled the task.
    pub cancelled: bool,
}

pub struct Producers {
    queue: Queue,
    kind: Kind,
    database_url: String,
    witness_url: String,
    pub orders: Mutex<BTreeMap<String, Order>>,
    pub stop: AtomicBool,
}

pub fn follow_up_name(name: &str) -> String {
    format!("{name}-next")
}

/// The name in a `param` that [`Producers::steps`] made.
pub fn name_in(param: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(param).ok()?[0][3].as_str()?.to_owned())
}

impl Producers {
    pub fn new(stage: &Stage) -> Self {
        Self {
            queue: stage.client(),
            kind: stage.shop().db.kind,
            database_url: stage.shop().db.url(),
            witness_url: stage.witness.url("/"),
            orders: Mutex::default(),
            stop: AtomicBool::new(false),
        }
    }

    /// Adds batches of tasks until it is told to stop. Nothing that fails is sent again.
    pub fn run(&self, producer: usize, in_outbox: bool, seed: u64) {
        let (mut random, mut session) = (StdRng::seed_from_u64(seed), None);
        let mut to_cancel: Vec<Order> = Vec::new();
        for batch in (0..).take_while(|_| !self.stop.load(Relaxed)) {
            std::thread::sleep(ms(50));
            let name = |index| format!("{producer}-{batch}-{index}");
            let mut orders: Vec<Order> = (0..BATCH).map(|index| draw(name(index), in_outbox, &mut random)).collect();
            if in_outbox {
                session = session.or_else(|| Session::connect(self.kind, &self.database_url).ok());
                session.take_if(|session| self.write(session, &mut orders, &to_cancel, &mut random).is_err());
            } else {
                self.add(&mut orders, &mut random);
                to_cancel.iter().for_each(|order| self.cancel(&order.name));
            }
            to_cancel = orders.iter().filter(|order| order.sequel.cancels()).cloned().collect();
            self.orders.lock().unwrap().extend(orders.into_iter().map(|order| (order.name.clone(), order)));
        }
    }

    fn add(&self, orders: &mut [Order], random: &mut StdRng) {
        let task = |order: &mut Order| {
            order.due_ms = now_ms() + order.delay_ms(random);
            let mut task = probe(self.steps(&order.name, order.work, random)).due(When::AtMs(order.due_ms));
            task.id = order.has_id.then(|| order.name.clone());
            task
        };
        let acknowledged = block_on(self.queue.add_all(&orders.iter_mut().map(task).collect::<Vec<_>>())).is_ok();
        orders.iter_mut().for_each(|order| order.acknowledged = acknowledged);
    }

    fn cancel(&self, name: &str) {
        let cancelled = matches!(block_on(self.queue.cancel(name)), Ok(Change::Done { .. }));
        self.orders.lock().unwrap().get_mut(name).expect("an earlier order").cancelled = cancelled;
    }

    /// One transaction, with the batch and the cancels for the batch before it. One in eight is rolled back.
    fn write(
        &self,
        session: &mut Session,
        orders: &mut [Order],
        to_cancel: &[Order],
        random: &mut StdRng,
    ) -> Result<(), String> {
        session.try_run("BEGIN")?;
        to_cancel.iter().try_for_each(|order| write_cancel(session, &order.name))?;
        for order in orders {
            let delay_ms = order.delay_ms(random);
            let (id, param) = (order.has_id.then_some(&order.name), self.steps(&order.name, order.work, random));
            let request = json!({ "executor": "probe", "param": param, "in": format!("{delay_ms}ms"), "id": id });
            order.due_ms = now_ms() + delay_ms;
            write_request(session, "orders", &order.name, &request)?;
            if order.sequel == Sequel::CancelAhead && random.random() {
                write_cancel(session, &order.name)?;
            } else if order.sequel == Sequel::Move {
                order.due_ms = now_ms() + 300;
                session.try_run(&to_outbox(&json!({ "move": order.name, "in": "300ms" })))?;
            }
        }
        // Meanwhile another producer commits rows that were inserted after these.
        std::thread::sleep(ms(random.random_range(0..40)));
        session.try_run(if random.random_ratio(1, 8) { "ROLLBACK" } else { "COMMIT" })
    }

    /// Every attempt reports to the witness, inserts a row with its name, and adds that row's weight to the totals.
    fn steps(&self, name: &str, work: Work, random: &mut StdRng) -> Value {
        let sql = |statement: &str, parameter: Value| {
            let statement = if self.kind == Kind::Postgres { statement.replace('?', "$1") } else { statement.into() };
            json!(["sql", statement, [parameter]])
        };
        let add_to =
            |id: usize| sql("UPDATE totals SET total = total + 1 WHERE id = ?", json!({ "integer": id.to_string() }));
        let weight = if work == Work::Deadlocks { 2 } else { 1 };
        let mut steps = vec![
            json!(["http", "POST", self.witness_url, name]),
            sql(&format!("INSERT INTO changes VALUES (?, {weight})"), json!({ "text": name })),
            json!(["sleep", random.random_range(0..20)]),
        ];
        if work == Work::Deadlocks {
            let first = random.random_range(0..PAIRED);
            steps.extend([add_to(first), json!(["sleep", 10]), add_to(first ^ 1)]);
        } else {
            steps.push(add_to(random.random_range(PAIRED..TOTALS)));
        }
        steps.extend(work.publishes().then(|| json!(["publish", "changed", name])));
        steps.extend(match work {
            Work::Nothing | Work::Deadlocks => None,
            Work::Increments => Some(json!(["increment", "increments", 1])),
            Work::ReadsState => {
                Some(json!(["read_and_add_one", format!("read-{}", random.random_range(0..COUNTERS)), 5]))
            }
            Work::FollowsUp => {
                let (name, has_id) = (follow_up_name(name), random.random::<bool>());
                let steps = self.steps(&name, Work::Nothing, random);
                Some(json!(["schedule", "probe", steps, FOLLOW_UP_MS, has_id.then_some(name)]))
            }
            Work::RetriesOnce => Some(json!(["before_attempt", 2, "retry", "once more", 0])),
            Work::Fails => Some(json!(["fail", "as planned"])),
        });
        steps.into()
    }
}

impl Order {
    fn delay_ms(&self, random: &mut StdRng) -> u64 {
        match self.sequel {
            Sequel::Nothing => random.random_range(0..600),
            Sequel::CancelAhead | Sequel::Move => FAR_MS,
            Sequel::CancelLate => random.random_range(20..70),
        }
    }
}

fn draw(name: String, in_outbox: bool, random: &mut StdRng) -> Order {
    let works = [
        (Work::Nothing, 6),
        (Work::Increments, 3),
        (Work::ReadsState, 3),
        (Work::FollowsUp, 3),
        (Work::RetriesOnce, 2),
        (Work::Fails, 1),
        (Work::Deadlocks, 1),
    ];
    let sequels =
        [(Sequel::Nothing, 7), (Sequel::CancelAhead, 1), (Sequel::CancelLate, 2), (Sequel::Move, i32::from(in_outbox))];
    let work = works.choose_weighted(random, |(_, weight)| *weight).unwrap().0;
    let sequel = sequels.choose_weighted(random, |(_, weight)| *weight).unwrap().0;
    let has_id = sequel != Sequel::Nothing || random.random();
    Order { name, has_id, work, sequel, in_outbox, due_ms: 0, acknowledged: false, cancelled: false }
}

/// The row of `cancels` keeps a task from being cancelled twice, which would hide a cancel that came out of order.
fn write_cancel(session: &mut Session, name: &str) -> Result<(), String> {
    if session.try_rows(&format!("SELECT 1 FROM cancels WHERE name = '{name}'"))?.is_empty() {
        write_request(session, "cancels", name, &json!({ "cancel": name }))?;
    }
    Ok(())
}

/// The row of `table` commits with the request, and outlasts it.
fn write_request(session: &mut Session, table: &str, name: &str, request: &Value) -> Result<(), String> {
    session.try_run(&format!("{}; INSERT INTO {table} VALUES ('{name}')", to_outbox(request)))
}

/// No request here has a quote or a backslash that SQL would need escaped.
fn to_outbox(request: &Value) -> String {
    format!("INSERT INTO ondue_outbox (request) VALUES ('{request}')")
}
