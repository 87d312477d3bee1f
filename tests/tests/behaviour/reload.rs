//! Plugins are added, replaced and removed while the daemon runs.

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::hostile::{RUN, handmade};
use crate::prelude::*;

fn bytes_of(name: &str) -> Vec<u8> {
    std::fs::read(component(name)).unwrap()
}

/// The same component with another digest.
fn version(component: &[u8], number: u32) -> Vec<u8> {
    [component, &[0, 6, 1, b'v'], &number.to_le_bytes()].concat()
}

#[test]
fn a_running_attempt_finishes_on_the_old_version_and_the_next_uses_the_new() {
    let mock = Mock::default();
    let (world, daemon) = World::with_probe(&mock.grant());
    let running = world.add(probe(json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    world.plugin("probe", "echo", "");
    world.wait_for_plugin(&daemon, "probe", |plugin| plugin.digest == digest_of("echo"));
    assert_eq!(world.ask(json!("new")), "new");
    mock.open_gate();
    assert_eq!(world.wait_for(&running, State::Done).digest, digest_of("probe"));
}

#[test]
fn swaps_under_load_fail_no_task() {
    let (world, daemon) = World::with_probe("attempts = 1");
    let mut added = 0;
    for name in ["echo", "noop", "probe", "echo"] {
        std::fs::copy(component(name), world.path("plugins/probe.wasm")).unwrap();
        until("the swap", || {
            added += world.add_all((0..100).map(|_| probe(json!([])))).len() as u64;
            world.report(&daemon).is_some_and(|plugins| plugins[0].digest == digest_of(name))
        });
    }
    assert_eq!(world.drain().done, added);
}

#[test]
fn a_file_that_does_not_load_leaves_the_last_good_version_and_says_how_to_mend_it() {
    let (world, daemon) = World::with_probe("");
    let good = bytes_of("probe");
    let huge_memory = handmade("", &format!("(memory $big 4000) {RUN}"));
    let bad: [(Vec<u8>, &str); 8] = [
        (good[..good.len() / 2].into(), "truncated"),
        (b"<html>404</html>".into(), "not WebAssembly"),
        (wat::parse_str("(module)").unwrap(), "core module, not a component: build it with"),
        (Vec::new(), "not WebAssembly"),
        (wat::parse_str("(component)").unwrap(), "build it for the world ondue:executor/executor"),
        (handmade(r#"(import "acme:db/query" (instance (export "go" (func))))"#, RUN), "acme:db/query"),
        (huge_memory, "raise `memory` in the manifest"),
        (handmade("", &format!("(table 1000000 funcref) {RUN}")), "too large for the sandbox"),
    ];
    for (bytes, advice) in bad {
        world.write("plugins/probe.wasm", bytes);
        let report = world.wait_for_plugin(&daemon, "probe", |plugin| {
            plugin.error.as_ref().is_some_and(|error| error.contains(advice))
        });
        assert_eq!(report.digest, digest_of("probe"));
        assert_eq!(world.ask(json!([["value", 1]])), json!([1]));
        assert_has!(world.ondue(&["plugins"]).stdout, advice);
    }
    std::fs::File::create(world.path("plugins/probe.wasm")).unwrap().set_len(129 << 20).unwrap();
    daemon.wait_for_log("larger than the limit of 128.0 MiB");
    world.write("plugins/probe.wasm", good);
    world.wait_for_plugin(&daemon, "probe", |plugin| plugin.error.is_none());
}

#[test]
fn a_slow_copy_serves_only_when_it_is_whole() {
    let (world, daemon) = World::with_probe("attempts = 1");
    let new = bytes_of("echo");
    let mut file = std::fs::File::create(world.path("plugins/probe.wasm")).unwrap();
    for part in new.chunks(new.len() / 3 + 1) {
        let_pass(&world, 250);
        assert_eq!(world.run(probe(json!([])), State::Done).digest, digest_of("probe"));
        file.write_all(part).unwrap();
    }
    world.wait_for_plugin(&daemon, "probe", |plugin| plugin.digest == digest_of("echo"));
}

#[test]
fn a_manifest_that_breaks_or_vanishes_leaves_the_last_good_pair_never_the_defaults() {
    let (world, daemon) = World::with_probe("[config]\nmode = \"old\"");
    let assert_refused = |cause: &str| {
        world.wait_for_plugin(&daemon, "probe", |plugin| {
            plugin.error.as_ref().is_some_and(|error| error.contains(cause))
        });
        assert_eq!(world.ask(json!([["config", "mode"]])), json!(["old"]));
    };
    for (manifest, cause) in [
        ("\ntimeot = \"1s\"", "probe.toml:2: unknown field `timeot`"),
        ("", "vanished or is empty"),
        ("timeout = 30", "probe.toml:1: timeout: \"30\" is not a duration: it needs a unit"),
        ("memory = 128", "memory: \"128\" is not a size"),
        ("attempts = 0", "probe.toml:1: attempts"),
        ("rate = \"fast\"", "not a rate"),
        ("allow_http = [\"example.com\"]", "not an origin"),
        ("component = \"../probe.wasm\"", "not a path"),
        ("component = \"typo.wasm\"", "typo.wasm is missing"),
        ("[config", "probe.toml:1"),
        ("[config]\ndelivery = \"at-most-once\"", "move it above"),
    ] {
        world.write("plugins/probe.toml", manifest);
        assert_refused(cause);
    }
    std::fs::remove_file(world.path("plugins/probe.toml")).unwrap();
    assert_refused("vanished");
    world.write("plugins/probe.toml", "\u{feff}\r\n[config]\r\n\r\nmode = \"new\"\r\ncount = 3\r\n");
    world.wait_for_plugin(&daemon, "probe", |plugin| plugin.error.is_none());
    assert_eq!(
        world.ask(json!([["config", "mode"], ["config", "count"], ["config", "absent"]])),
        json!(["new", "3", null])
    );
}

#[test]
fn a_removed_plugins_tasks_wait_for_its_return() {
    let (world, daemon) = World::with_probe("");
    world.write("plugins/alias.toml", "component = \"probe.wasm\"");
    world.run(task("alias", json!([])), State::Done);
    std::fs::remove_file(world.path("plugins/probe.wasm")).unwrap();
    until("both to unload", || {
        world.report(&daemon).is_some_and(|plugins| plugins.iter().all(|plugin| plugin.digest.is_none()))
    });
    let id = world.add(task("alias", json!([])));
    assert_eq!(world.show(&id).waiting, Some(Waiting::NoPlugin));
    world.plugin("probe", "probe", "");
    assert_eq!(world.wait_for(&id, State::Done).attempts, 1);
    std::fs::remove_file(world.path("plugins/alias.toml")).unwrap();
    until("the alias to go", || world.report(&daemon).is_some_and(|plugins| plugins.len() == 1));
}

#[test]
fn a_kubernetes_volume_swap_and_a_replaced_directory_both_reload() {
    let world = World::default();
    world.write("plugins/..v1/e.wasm", bytes_of("noop"));
    world.write("plugins/..v2/e.wasm", bytes_of("echo"));
    symlink("..v1", world.path("plugins/..data")).unwrap();
    symlink("..data/e.wasm", world.path("plugins/e.wasm")).unwrap();
    let daemon = world.daemon(&["--scan-interval", "200ms"]);
    symlink("..v2", world.path("plugins/..data_tmp")).unwrap();
    std::fs::rename(world.path("plugins/..data_tmp"), world.path("plugins/..data")).unwrap();
    world.wait_for_plugin(&daemon, "e", |plugin| plugin.digest == digest_of("echo"));

    world.write("next/e.wasm", bytes_of("noop"));
    std::fs::rename(world.path("plugins"), world.path("previous")).unwrap();
    daemon.wait_for_log("the loaded plugins keep serving");
    world.run(task("e", json!(1)), State::Done);
    std::fs::rename(world.path("next"), world.path("plugins")).unwrap();
    world.wait_for_plugin(&daemon, "e", |plugin| plugin.digest == digest_of("noop"));
}

#[test]
fn a_thousand_reloads_leave_memory_mappings_and_descriptors_level() {
    let (world, base) = (World::default(), handmade("", &format!("(data (i32.const 2000) \"an image\") {RUN}")));
    let daemon = world.daemon(&["--cache-dir", "cache"]);
    let reload_fifty = |round: u32| {
        let versions: Vec<_> = (0..50).map(|n| version(&base, round * 50 + n)).collect();
        versions.iter().enumerate().for_each(|(n, bytes)| world.write(&format!("plugins/e{n:02}.wasm"), bytes));
        let digests = || world.report(&daemon).unwrap_or_default().into_iter().map(|plugin| plugin.digest);
        until("the reloads", || digests().eq(versions.iter().map(|bytes| Some(sha256(bytes)))));
        world.add_all((0..50).map(|n| task(&format!("e{n:02}"), json!(0))));
        world.drain();
    };
    let maps = || std::fs::read_to_string(format!("/proc/{}/maps", daemon.process.0.id())).unwrap().lines().count();
    let usage = || [daemon.process.memory("VmRSS") as usize >> 20, maps(), daemon.process.count("fd")];
    (0..4).for_each(reload_fifty);
    let before = usage();
    (4..24).for_each(reload_fifty);
    let after = usage();
    assert!(
        after.iter().zip(before).zip([25, 200, 70]).all(|((after, before), slack)| *after <= before + slack),
        "{before:?} {after:?}"
    );
}

#[test]
fn compiled_code_is_cached_across_restarts_only_in_a_private_directory() {
    let world = World::default();
    world.plugin("noop", "noop", "");
    let cached = || {
        let listing = Output::of(
            world.program("find").args(["cache/compiled", "-type", "f", "-size", "+8", "-printf", "%i %T@\n"]),
            b"",
        );
        listing.stdout
    };
    world.daemon(&["--cache-dir", "cache"]).stop();
    let first = cached();
    assert_eq!(first.lines().count(), 1);
    world.daemon(&["--cache-dir", "cache"]).stop();
    assert_eq!(cached(), first);

    std::fs::set_permissions(world.path("cache/compiled"), std::fs::Permissions::from_mode(0o777)).unwrap();
    for unusable in ["cache", "plugins/noop.wasm/cache"] {
        let daemon = world.daemon(&["--cache-dir", unusable]);
        assert_logs!(daemon, "will not be cached");
        world.run(task("noop", json!(1)), State::Done);
    }
}
