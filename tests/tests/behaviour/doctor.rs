//! `ondue doctor`.

use crate::prelude::*;

#[test]
fn a_sound_set_up_has_no_findings() {
    let world = World::with("ondue", &["--appendonly", "yes"]);
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&[]);
    let findings = world.ondue(&["doctor", "--json"]).exits(0).json_lines();
    assert!(findings.len() > 5 && findings.iter().all(|finding| finding["level"] == "ok"), "{findings:?}");
}

#[test]
fn each_fault_is_found_with_its_remedy() {
    let world = World::with("ondue", &["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lfu"]);
    world.plugin("probe", "probe", "");
    world.write("plugins/broken.wasm", "x");
    world.add(task("prboe", json!(1)));
    world.zadd(now_ms() + 3_600_000, "order:42");
    world.zadd(now_ms() * 1000, r#"{"triggerExecutor": "probe"}"#);
    world.zadd(now_ms() * 10, r#"{"triggerExecutor": "probe", "param": 1}"#);
    let _daemon = world.daemon(&["--allow-eviction"]);
    let mut doctor = world.command(&["doctor"]);
    ondue_tests::skew_clock(&mut doctor, "+5m");
    assert_has!(
        Output::of(&mut doctor, b"").exits(1).stdout,
        "set it to noeviction",
        "set appendonly yes",
        "check NTP",
        "1 member cannot be decoded",
        "1 member scored in micro- or nanoseconds",
        "1 member dated over ten years",
        "prboe has 1 task and no plugin: add prboe.wasm (the nearest is probe)",
        "a plugin does not load on",
        "would not load: plugins/broken.wasm: it is not WebAssembly",
    );
}
