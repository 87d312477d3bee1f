//! Each limit on a guest, obeyed and violated. A guest that breaks one fails alone, with a clear reason.

use crate::prelude::*;

#[track_caller]
fn assert_dies(world: &World, steps: Value, reason: &str) {
    assert_has!(error(&world.run(probe(steps), State::Dead)), reason);
}

/// A component with this core code, whose handler returns what `run` leaves at address 0: done, unless it writes.
pub fn handmade(imports: &str, core: &str) -> Vec<u8> {
    wat::parse_str(format!(
        r#"(component {imports}
          (core module $m
            (memory (export "memory") 1)
            (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
            {core})
          (core instance $i (instantiate $m))
          (type $retry (record (field "reason" string) (field "after-ms" (option u64))))
          (type $outcome (variant (case "done" (option string)) (case "retry" $retry) (case "snooze" u64) (case "fail" string)))
          (func $run (param "param" string) (result $outcome)
            (canon lift (core func $i "run") (memory (core memory $i "memory")) (realloc (core func $i "realloc"))))
          (instance $handler (export "retry" (type $retry)) (export "outcome" (type $outcome)) (export "run" (func $run)))
          (export "ondue:executor/handler@1.0.0" (instance $handler)))"#
    ))
    .unwrap()
}

pub const RUN: &str = r#"(func (export "run") (param i32 i32) (result i32) i32.const 0)"#;

#[test]
fn spinning_sleeping_and_a_dripping_response_all_end_at_the_deadline() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&format!("{}attempts = 1\ntimeout = \"1s\"", mock.grant()));
    world.ask(json!([["spin", 20], ["sleep", 20]]));
    let steps =
        [json!(["spin"]), json!(["sleep", 3_600_000]), json!(["http", "GET", mock.url("/drip")]), at_gate(&mock)];
    for id in steps.map(|step| world.add(probe(json!([step])))) {
        assert_eq!(error(&world.wait_for(&id, State::Dead)), "timed out after 1s");
    }
    mock.wait_for_open(0);
}

#[test]
fn memory_stack_handles_and_sizes_are_limited() {
    let (world, _daemon) = World::with_probe("attempts = 1\nmemory = \"64MiB\"");
    world.ask(json!([["hold_mib", 50], ["handles", 900], ["random_bytes", 1 << 20], ["effects", 256]]));
    world.ask(json!([["effect_bytes", 1 << 20], ["result_bytes", (1 << 20) - 4]]));
    assert_dies(&world, json!([["hold_mib", 70]]), "memory limit of 64.0 MiB exceeded");
    assert_dies(&world, json!([["recurse"]]), "call stack exhausted");
    assert_dies(&world, json!([["handles", 2000]]), "handle limit");
    assert_dies(&world, json!([["random_bytes", 2 << 20]]), "exceeds limit");
    assert_dies(&world, json!([["result_bytes", 1 << 20]]), "the result is 1048580 bytes, over the limit");
    assert_dies(&world, json!([["result_bytes", 9 << 20]]), "limit of 8 MiB");
    assert_dies(&world, json!([["log_bytes", 9 << 20]]), "limit of 8 MiB");
    assert_dies(&world, json!([["effects", 257]]), "at most 256 effects");
    assert_dies(&world, json!([["effect_bytes", 2 << 20]]), "at most 1 MiB");
}

#[test]
fn handmade_guests_meet_the_same_limits() {
    let run = |body: &str| format!(r#"(func (export "run") (param i32 i32) (result i32) {body} i32.const 0)"#);
    let result_is_at_64 = "(i32.store8 (i32.const 8) (i32.const 1)) (i32.store (i32.const 12) (i32.const 64)) (i32.store (i32.const 16) (i32.const 4))";
    let guests = [
        (
            format!("(table 1 funcref) {}", run("(drop (table.grow (ref.null func) (i32.const 100000000)))")),
            "table limit",
        ),
        (
            format!(
                "(memory $second 1) {}",
                run("(drop (memory.grow (i32.const 100))) (drop (memory.grow $second (i32.const 100)))")
            ),
            "memory limit",
        ),
        (format!("(func $forever (loop $again (br $again))) (start $forever) {RUN}"), "timed out"),
        (format!("(func $crash unreachable) (start $crash) {RUN}"), "failed to start"),
        (format!(r#"(data (i32.const 64) "oops") {}"#, run(result_is_at_64)), "the result is not JSON"),
    ];
    let world = World::default();
    for (index, (core, _)) in guests.iter().enumerate() {
        world.write(&format!("plugins/g{index}.toml"), "attempts = 1\nmemory = \"10MiB\"\ntimeout = \"1s\"");
        world.write(&format!("plugins/g{index}.wasm"), handmade("", core));
    }
    world.write("plugins/good.wasm", handmade("", RUN));
    let _daemon = world.daemon(&[]);
    for (index, (_, reason)) in guests.iter().enumerate() {
        assert_has!(error(&world.run(task(&format!("g{index}"), json!(0)), State::Dead)), *reason);
    }
    world.run(task("good", json!(0)), State::Done);
}

#[test]
fn a_flood_of_output_is_cut_off() {
    let (world, daemon) = World::with_probe("");
    world.ask(json!([["print", "flood", 20_000]]));
    world.ask(json!([["log_bytes", 4 << 20]]));
    let log = daemon.log();
    assert_eq!(log.matches("flood").count(), 200);
    assert!(log.len() < 64 << 10);
    assert_has!(log, "the rest of this attempt's output is dropped");
}

#[test]
fn nothing_is_granted_by_default() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe("attempts = 1");
    let steps = json!([
        ["connect", format!("127.0.0.1:{}", mock.port)],
        ["read_file", world.path("plugins/probe.toml")],
        ["variables"]
    ]);
    assert_eq!(world.ask(steps), json!([false, false, 0]));
    assert_dies(&world, json!([["http", "GET", mock.url("/")]]), mock.grant().trim());
    assert_dies(&world, json!([["publish", "orders", "x"]]), r#"add allow_publish = ["orders"]"#);
    assert_dies(&world, json!([["schedule", "probe", []]]), r#"add allow_schedule = ["probe"]"#);
    assert_dies(&world, json!([["cancel", "x"]]), "allow_schedule");
    assert!(mock.seen().connections.is_empty());
}

#[test]
fn the_daemon_stays_within_its_memory_budget_and_evictions_cost_no_attempt() {
    let world = World::default();
    world.plugin("probe", "probe", "attempts = 1");
    world.plugin("hog", "probe", "attempts = 1");
    let daemon = world.daemon(&["--memory-budget", "200MiB"]);
    let before = daemon.process.memory("VmHWM");
    world.add_all((0..40).map(|_| probe(json!([["hold_mib", 30], ["sleep", 50]]))));
    world.add_all((0..10).map(|_| task("hog", json!([["hold_mib", 60], ["sleep", 20], ["hold_mib", 1000]]))));
    let counts = world.drain();
    assert_eq!((counts.done, counts.dead), (40, 10));
    assert!(world.list(State::Dead).iter().all(|task| error(task).contains("half of --memory-budget")));
    let grown = daemon.process.memory("VmHWM") - before;
    assert!(grown < 260 << 20, "it grew by {grown} bytes");
}

#[test]
fn executors_that_spin_or_hang_leave_room_for_another() {
    let world = World::default();
    let troublemakers = [
        ("spins", json!([["spin"]])),
        ("hangs", json!([["sleep", 3_600_000]])),
        ("hangs-too", json!([["sleep", 3_600_000]])),
    ];
    troublemakers.iter().for_each(|(executor, _)| world.plugin(executor, "probe", "timeout = \"10m\""));
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&["--slots", "64"]);
    troublemakers
        .iter()
        .for_each(|(executor, steps)| _ = world.add_all((0..500).map(|_| task(executor, steps.clone()))));
    world.wait_for_counts(|counts| counts.running >= 40);
    world.add_all((0..200).map(|_| probe(json!([]))));
    world.wait_for_counts(|counts| counts.done == 200);
    assert!(world.stats().executors.values().all(|executor| executor.counts.running <= 32));
}

#[test]
fn every_slot_can_run_while_as_many_instances_as_may_wait_for_reuse() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", "");
    let reused = world.aliases("reused", 300, "probe", "reuse = 10");
    let fresh = world.aliases("fresh", 16, "probe", &mock.grant());
    let _daemon = world.daemon(&["--slots", "16", "--memory-budget", "4GiB"]);
    world.add_all(reused.iter().map(|executor| task(executor, json!([]))));
    world.drain();
    world.add_all(fresh.iter().map(|executor| task(executor, json!([["http", "POST", mock.url("/gate")]]))));
    mock.wait_for_open(16);
    mock.open_gate();
    assert_eq!(world.drain().done, 316);
}

#[test]
fn a_backlog_of_heavy_tasks_does_not_time_itself_out() {
    let (world, _daemon) = World::with_probe("attempts = 1\ntimeout = \"3s\"");
    let once = result(&world.run(probe(json!([["now_us"], ["work", 20_000_000], ["now_us"]])), State::Done));
    // About 20 ms each, and together more than the deadline on any number of cores.
    let work = 20_000_000 * 20_000 / (once[1].as_u64().unwrap() - once[0].as_u64().unwrap());
    let count = 200 * std::thread::available_parallelism().unwrap().get().min(8);
    world.add_all((0..count).map(|_| probe(json!([["work", work]]))));
    assert_eq!(world.drain().dead, 0);
}

#[test]
fn the_daemon_runs_under_a_low_limit_on_address_space() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let mut limited = world.run_under_ulimit("-v 3000000");
    let daemon = world.daemon_from(&mut limited);
    world.add_all((0..1500).map(|_| probe(json!([["hold_mib", 1], ["sleep", 50]]))));
    assert_eq!(world.drain().done, 1500);
    assert_logs!(daemon, "cannot reserve the instance pool");
}

#[test]
fn what_the_host_holds_for_guests_counts_against_the_budget() {
    let world = World::default();
    world.plugin("probe", "probe", "attempts = 1");
    let daemon = world.daemon(&["--memory-budget", "200MiB"]);
    (0..8).for_each(|key| _ = world.ask(json!([["set", key.to_string(), "x".repeat(1_000_000)]])));
    let before = daemon.process.memory("VmHWM");
    let steps: Vec<Value> =
        (0..8).map(|key| json!(["touch", key.to_string()])).chain([json!(["sleep", 300])]).collect();
    world.add_all((0..60).map(|_| probe(json!(steps))));
    assert_eq!(world.drain().done, 68);
    let grown = daemon.process.memory("VmHWM") - before;
    assert!(grown < 300 << 20, "it grew by {grown} bytes");
}
