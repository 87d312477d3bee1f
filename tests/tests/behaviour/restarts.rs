//! A restart, or a new daemon, meets plugin files that do not load.

use ondue_tests::Daemon;
use ondue_tests::api::{Api, TOKEN};

use crate::prelude::*;

const MANIFEST: &str = "delivery = \"at-most-once\"\nconcurrency = 1\n[config]\nmode = \"old\"";

/// Daemons with the same `disk` share a cache directory. It does not wait for the daemon to be ready.
fn start(world: &World, disk: &str) -> Api {
    let port = ondue_tests::process::free_port();
    let mut command = world.command(&["run", "--cache-dir", disk, "--listen", &format!("127.0.0.1:{port}")]);
    Api { daemon: world.daemon_from(command.env("ONDUE_TOKEN", TOKEN)), port, client: ondue_tests::http_client() }
}

fn after_a_good_run() -> World {
    let world = World::default();
    world.plugin("probe", "probe", MANIFEST);
    let mut api = start(&world, "disk");
    until("the record", || is_recorded(&world));
    api.daemon.stop();
    world
}

fn is_recorded(world: &World) -> bool {
    block_on(world.queue.executors_with_manifests()).unwrap().contains("probe")
}

fn error_of(world: &World, daemon: &Daemon) -> String {
    world.wait_for_plugin(daemon, "probe", |plugin| plugin.error.is_some()).error.unwrap()
}

fn remove(world: &World, file: &str) {
    std::fs::remove_file(world.path(file)).unwrap();
}

fn truncate_component(world: &World) {
    world.write("plugins/probe.wasm", &std::fs::read(component("probe")).unwrap()[..5000]);
}

type Damage = fn(&World);

/// Each way to break the files, with its error.
const DAMAGE: [(Damage, &str); 5] = [
    (|world| world.write("plugins/probe.toml", ""), "vanished or is empty"),
    (|world| world.write("plugins/probe.toml", "\u{feff}\r\n"), "vanished or is empty"),
    (|world| remove(world, "plugins/probe.toml"), "vanished or is empty"),
    (|world| world.write("plugins/probe.toml", "concurency = 1"), "unknown field"),
    (truncate_component, "truncated"),
];

#[test]
fn the_last_good_pair_outlasts_a_restart() {
    let world = after_a_good_run();
    for (damage, cause) in DAMAGE {
        world.plugin("probe", "probe", MANIFEST);
        damage(&world);
        // The daemon's own disk is enough.
        world.redis().run(("DEL", world.key("manifests")));
        let mut api = start(&world, "disk");
        assert_has!(error_of(&world, &api.daemon), cause);
        until("readiness", || api.is_ready());
        assert_eq!(world.ask(json!([["config", "mode"]])), json!(["old"]));
        let trapped = world.run(probe(json!([["panic", "once"]])), State::Dead);
        assert_eq!((trapped.attempts, trapped.digest), (1, digest_of("probe")));
        api.daemon.wait_for_log("the last good version keeps serving");
        api.daemon.stop();
    }
}

#[test]
fn a_daemon_without_a_last_good_pair_is_not_ready_and_never_uses_the_defaults() {
    let world = after_a_good_run();
    for (index, (damage, cause)) in DAMAGE.into_iter().enumerate() {
        damage(&world);
        let id = world.add(probe(json!([["config", "mode"]])));
        let mut api = start(&world, &format!("new-disk-{index}"));
        assert_has!(error_of(&world, &api.daemon), cause);
        assert_has!(api.call("GET", "/readyz", "", 503)["detail"], "the plugin probe does not load");
        assert_has!(world.ondue(&["doctor"]).exits(1).stdout, "would not load", cause);
        assert_eq!(world.show(&id).waiting, Some(Waiting::NoPlugin));

        world.plugin("probe", "probe", MANIFEST);
        until("readiness", || api.is_ready());
        assert_eq!(result(&world.wait_for(&id, State::Done)), json!(["old"]));
        api.daemon.stop();
    }
}

#[test]
fn a_damaged_copy_is_not_served() {
    let world = after_a_good_run();
    let copy = Output::of(world.program("find").args(["disk/last-good", "-name", "*.wasm"]), b"").stdout;
    world.write(copy.trim(), std::fs::read(component("echo")).unwrap());
    truncate_component(&world);
    let api = start(&world, "disk");
    api.daemon.wait_for_log("is damaged");
    assert!(!api.is_ready());
}

#[test]
fn a_bad_new_plugin_leaves_a_running_daemon_ready() {
    let world = World::default();
    let api = start(&world, "disk");
    until("readiness", || api.is_ready());
    truncate_component(&world);
    assert_has!(error_of(&world, &api.daemon), "truncated");
    assert!(api.is_ready());
}

#[test]
fn a_plugin_that_was_removed_whole_may_come_back_without_a_manifest() {
    for is_running in [true, false] {
        let world = after_a_good_run();
        let running = is_running.then(|| start(&world, "disk"));
        ["plugins/probe.toml", "plugins/probe.wasm"].into_iter().for_each(|file| remove(&world, file));
        let api = running.unwrap_or_else(|| start(&world, "disk"));
        until("the record to go", || !is_recorded(&world));
        let kept = || Output::of(world.program("find").args(["disk/last-good", "-type", "f"]), b"").stdout;
        until("the copy to go", || kept().is_empty());

        world.plugin("probe", "probe", "");
        assert_eq!(world.ask(json!([["config", "mode"]])), json!([null]));
        assert!(api.is_ready());
    }
}

#[test]
fn a_daemon_that_never_had_a_plugin_leaves_its_record_alone() {
    let world = after_a_good_run();
    world.write("others/echo.wasm", std::fs::read(component("echo")).unwrap());
    let _daemon = world.spawn(&mut world.command(&["run", "--plugins", "others", "--cache-dir", "disk"]));
    world.run(task("echo", json!(1)), State::Done);
    assert!(is_recorded(&world));
}

#[test]
fn a_copy_from_before_the_executor_had_a_manifest_is_not_served() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    start(&world, "old-disk").daemon.stop();
    world.write("plugins/probe.toml", MANIFEST);
    let _other = start(&world, "disk");
    until("the record", || is_recorded(&world));
    world.write("plugins/probe.toml", "");
    let api = start(&world, "old-disk");
    assert_eq!(world.wait_for_plugin(&api.daemon, "probe", |plugin| plugin.error.is_some()).digest, None);
    assert!(!api.is_ready());
}

#[test]
fn a_component_that_was_taken_away_does_not_come_back() {
    let world = after_a_good_run();
    let running = start(&world, "disk");
    remove(&world, "plugins/probe.wasm");
    world.wait_for_plugin(&running.daemon, "probe", |plugin| plugin.digest.is_none());
    world.write("plugins/probe.toml", "concurency = 1");
    for api in [running, start(&world, "disk")] {
        let is_typo = |error: &String| error.contains("unknown field");
        let report = world.wait_for_plugin(&api.daemon, "probe", |plugin| plugin.error.as_ref().is_some_and(is_typo));
        assert_eq!(report.digest, None);
    }
}

#[test]
fn a_changed_secret_reaches_the_last_good_version() {
    let world = World::default();
    world.write("token", "old");
    world.plugin("probe", "probe", "[secrets]\ntoken = { file = \"../token\" }");
    let daemon = world.daemon(&["--scan-interval", "50ms"]);
    world.write("plugins/probe.toml", "[broken");
    error_of(&world, &daemon);
    world.write("token", "rotated");
    until("the new secret", || world.ask(json!([["secret_length", "token"]])) == json!([7]));
}

#[test]
fn a_shared_component_whose_name_is_no_executors_leaves_the_daemon_ready() {
    let world = World::default();
    world.plugin("lib+1", "probe", "");
    world.aliases("e", 1, "lib+1", "");
    let api = start(&world, "disk");
    until("readiness", || api.is_ready());
}
