//! What users are promised, shown with the real binary, real Redis servers and real components.

mod api;
mod authoring;
mod bad_setups;
mod bulk;
mod changes;
mod conflicts;
mod cron;
mod cron_expressions;
mod delivery;
mod doctor;
mod durability;
mod effects;
mod examples;
mod executors;
mod failovers;
mod failures;
mod groups;
mod history;
mod hostile;
mod http;
mod ids;
mod intake;
mod languages;
mod leases;
mod lilishop;
mod limits;
mod logs;
mod members;
mod messages;
mod model;
mod outages;
mod outbox;
mod parsers;
mod reasons;
mod reload;
mod restarts;
mod secrets;
mod settings;
mod sql;
mod sql_commits;
mod sql_connections;
mod sql_examples;
mod sql_js;
mod sql_python;
mod starts;
mod task_files;
mod tls;
mod topologies;
mod tracing;
mod turns;
mod typed_input;
mod upgrade;
mod waiting;
mod webhook;

mod prelude {
    pub use ondue::{Addition, Change, NewTask, State, Task, Waiting, When};
    pub use ondue_tests::mock::Mock;
    pub use ondue_tests::process::Signal;
    pub use ondue_tests::world::{Output, error, probe, result, task};
    pub use ondue_tests::{World, assert_has, assert_logs, block_on, component, ms, now_ms, sha256, until};
    pub use serde_json::{Value, json};

    pub const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

    pub fn digest_of(component_name: &str) -> Option<String> {
        Some(sha256(&std::fs::read(component(component_name)).unwrap()))
    }

    /// A step that holds the attempt until the mock's gate opens.
    pub fn at_gate(mock: &Mock) -> Value {
        json!(["http", "POST", mock.url("/gate"), "$id"])
    }

    /// Returns once Redis's clock is past this long from now.
    pub fn let_pass(world: &World, milliseconds: u64) {
        let end = now_ms() + milliseconds;
        until("time to pass", || block_on(world.queue.now_ms()).is_ok_and(|now| now > end));
    }

    /// A property test that takes the same cases in every run.
    pub fn seeded(cases: u32) -> proptest::test_runner::Config {
        let rng_seed =
            proptest::test_runner::RngSeed::Fixed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()));
        proptest::test_runner::Config {
            cases,
            rng_seed,
            failure_persistence: None,
            max_shrink_iters: 300,
            ..Default::default()
        }
    }
}
