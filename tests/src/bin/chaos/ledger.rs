//! What was accepted and what ran, kept outside Redis, and the check of one against the other.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ondue::{BulkChange, Filter, Queue, When};
use ondue_tests::world::probe;
use ondue_tests::{block_on, ms, now_ms, within};
use serde_json::{Value, json};

use crate::faults::{Stage, Topology};

const BATCH: usize = 50;

pub struct Ledger {
    queue: Queue,
    /// Where plain `ZADD`s go. Behind a failover they could be lost before ondue sees them, so there are none.
    plain: Option<redis::Client>,
    steps: Value,
    /// The due time of each task whose add was acknowledged.
    accepted: Mutex<HashMap<String, u64>>,
    retried_dead: AtomicUsize,
}

impl Ledger {
    pub fn new(stage: &Stage) -> Self {
        let standalone = stage.topology == Topology::Standalone;
        let report = json!(["http", "POST", stage.witness.url("/slow/40"), "$id"]);
        Self {
            queue: stage.client(),
            plain: standalone.then(|| redis::Client::open(stage.world.redis().url()).unwrap()),
            steps: json!([report, ["increment", "count", 1], ["publish", "effects", "$id"]]),
            accepted: Mutex::default(),
            retried_dead: AtomicUsize::new(0),
        }
    }

    /// Adds tasks up to the quota, until `total` are accepted. A batch that fails is dropped: its tasks may or may
    /// not run, but not twice.
    pub fn produce(&self, quota: &AtomicUsize, total: usize) {
        let mut progress = Instant::now();
        for batch in 0.. {
            std::thread::sleep(ms(10));
            match self.accepted.lock().unwrap().len() {
                accepted if accepted >= total => return,
                _ if progress.elapsed() > ms(180_000) => panic!("the campaign has stalled"),
                accepted if accepted >= quota.load(Relaxed) => continue,
                _ => {}
            }
            let tasks: Vec<(String, u64)> =
                (0..BATCH).map(|n| (format!("{batch}-{n}"), now_ms() + (n * n % 400) as u64)).collect();
            if self.add(&tasks, batch % 4 == 0) {
                self.accepted.lock().unwrap().extend(tasks);
                progress = Instant::now();
            }
        }
    }

    /// One `param` in ten is large enough to be stored apart.
    fn param(&self, id: &str) -> Value {
        let mut steps = self.steps.clone();
        if id.ends_with('7') {
            steps.as_array_mut().unwrap().push(json!(["before_attempt", 0, "x".repeat(3000)]));
        }
        steps
    }

    fn add(&self, tasks: &[(String, u64)], by_zadd: bool) -> bool {
        if let Some(client) = self.plain.as_ref().filter(|_| by_zadd) {
            let member =
                |id: &str| json!({ "triggerExecutor": "probe", "taskId": id, "param": self.param(id) }).to_string();
            let members: Vec<_> = tasks.iter().map(|(id, due)| (due, member(id))).collect();
            return client
                .get_connection()
                .and_then(|mut redis| redis::cmd("ZADD").arg("ondue").arg(members).exec(&mut redis))
                .is_ok();
        }
        let task = |(index, (id, due)): (usize, &(String, u64))| {
            let task = probe(self.param(id)).id(id).due(When::AtMs(*due));
            if index < 5 { task.group(format!("group-{}", due % 500)) } else { task }
        };
        block_on(self.queue.add_all(&tasks.iter().enumerate().map(task).collect::<Vec<_>>())).is_ok()
    }

    pub fn check(&self, stage: &mut Stage) -> Vec<String> {
        // Five lost leases rightly make a task dead. It is not lost, and a retry must finish it.
        within(ms(300_000), "the drain", || {
            let retried = block_on(self.queue.change_matching(
                BulkChange::Retry,
                &Filter::default().executor("probe"),
                false,
                |_| (),
            ))
            .ok()?;
            self.retried_dead.fetch_add(retried.changed as usize, Relaxed);
            let counts = block_on(self.queue.stats()).ok()?.counts;
            (counts.incoming + counts.scheduled + counts.running + counts.dead == 0).then_some(())
        });
        let mut violations = stage.broken_daemons();

        let (mut first_runs, mut effects) = (HashMap::new(), HashMap::<String, usize>::new());
        stage
            .witness
            .seen()
            .requests
            .iter()
            .for_each(|request| _ = first_runs.entry(request.text()).or_insert(request.at_ms));
        let published = stage.world.published("effects");
        published.iter().for_each(|id| *effects.entry(id.clone()).or_default() += 1);
        violations.extend(
            effects.iter().filter(|(_, times)| **times > 1).map(|(id, _)| format!("the effects of {id} were doubled")),
        );
        for (id, due) in self.accepted.lock().unwrap().iter() {
            match first_runs.get(id) {
                Some(ran) if ran < due => violations.push(format!("{id} ran {} ms early", due - ran)),
                Some(_) if effects.contains_key(id) => {}
                _ => violations.push(format!("{id} was lost")),
            }
        }
        let count: usize = stage.world.redis().call(("HGET", stage.world.key("state"), "probe\0count"));
        violations.extend(
            (count != published.len()).then(|| format!("{count} increments beside {} messages", published.len())),
        );
        violations.truncate(20);
        violations
    }

    pub fn summary(&self, stage: &Stage) -> String {
        let (accepted, runs) = (self.accepted.lock().unwrap().len(), stage.witness.seen().requests.len());
        format!("{accepted} accepted, {runs} attempts seen, {} dead and retried", self.retried_dead.load(Relaxed))
    }
}
