//! `ondue new`, `build`, `try` and `check`, outside this checkout.

use std::process::Command;

use crate::prelude::*;

/// Rust projects share a target directory, so that the SDK's dependencies are compiled once.
fn in_project(world: &World, project: &str, mut command: Command) -> Command {
    command.current_dir(world.path(project)).env("CARGO_TARGET_DIR", ondue_tests::root().join("target/authoring"));
    command
}

fn run_in(world: &World, project: &str, line: &str) -> Output {
    let mut shell = world.program("sh");
    shell
        .args(["-c", line])
        .env("PATH", format!("{}:{}", ondue_tests::built("target/release").display(), std::env::var("PATH").unwrap()));
    Output::of(&mut in_project(world, project, shell), b"")
}

fn a_new_project_builds_passes_its_test_and_is_served(language: &str, test: &str) {
    let world = World::default();
    world.write("ondue.toml", "");
    let _daemon = world.daemon(&[]);
    world.ondue(&["new", "my-greeter", "--lang", language]).exits(0);
    assert_has!(run_in(&world, "my-greeter", "ondue build").exits(0).stdout, "plugins/my-greeter.wasm");
    run_in(&world, "my-greeter", test).exits(0);
    assert_has!(result(&world.run(task("my-greeter", json!({ "name": "Ada" })), State::Done)), "Hello, Ada!");
    assert_eq!(std::fs::read_dir(world.path("plugins")).unwrap().count(), 2);
}

#[test]
fn a_rust_project_works() {
    a_new_project_builds_passes_its_test_and_is_served("rust", "cargo test --release");
}

#[test]
fn a_python_project_works() {
    a_new_project_builds_passes_its_test_and_is_served("python", ".venv/bin/pytest");
}

#[test]
fn javascript_and_typescript_projects_work() {
    a_new_project_builds_passes_its_test_and_is_served("js", "npm test");
    a_new_project_builds_passes_its_test_and_is_served("ts", "npm test");
}

#[test]
fn watch_builds_each_save_of_an_example_and_a_failed_build_changes_nothing() {
    let world = World::default();
    world.write("ondue.toml", "");
    world.ondue(&["new", "sale", "--example", "promotion"]).exits(0);
    let watch = world.spawn(&mut in_project(&world, "sale", world.command(&["build", "--watch"])));
    let builds = |count| {
        ondue_tests::within(ms(900_000), "a build", || {
            (watch.log().matches("Waiting for a save").count() >= count).then_some(())
        })
    };
    let trial = || world.ondue(&["try", "sale", r#"{"promotion": "p", "ends_at_ms": 4076010000000}"#]).exits(0).stdout;
    builds(1);
    assert_has!(trial(), "starting p", "schedule sale", "as promotion:p:end");

    let source = std::fs::read_to_string(world.path("sale/src/lib.rs")).unwrap();
    world.write("sale/src/lib.rs", "not Rust");
    builds(2);
    assert_has!(watch.log(), "the build failed");
    assert_has!(trial(), "starting p");
    world.write("sale/src/lib.rs", source.replace("starting {", "opening {"));
    builds(3);
    assert_has!(trial(), "opening p");

    // The watcher's own output may be kept in the project.
    ["sale/nohup.out", "sale/build.log"].into_iter().for_each(|output| world.write(output, "Built"));
    std::thread::sleep(ms(1500));
    assert_eq!(watch.log().matches("Waiting for a save").count(), 3);
}

#[test]
fn a_missing_toolchain_gets_the_command_to_install_it_and_new_overwrites_nothing() {
    let world = World::default();
    for (language, advice) in [("rust", "sh.rustup.rs"), ("python", "install python"), ("js", "install node")] {
        world.ondue(&["new", language, "--lang", language]).exits(0);
        assert_has!(
            Output::of(world.command(&["build", language]).env("PATH", "/nowhere"), b"").exits(1).stderr,
            "is not installed",
            advice
        );
    }
    assert_has!(world.ondue(&["new", "rust"]).exits(1).stderr, "is not empty");
    assert_has!(world.ondue(&["new", "my plugin"]).exits(1).stderr, "cannot name a project");
    assert_has!(world.ondue(&["build"]).exits(1).stderr, "ondue new");
}

#[test]
fn try_needs_no_redis_and_prints_what_would_be_committed() {
    let world = World::default();
    world.plugin("probe", "probe", "allow_publish = [\"out\"]");
    let offline = |arguments: &[&str]| Output::of(world.command(arguments).env("ONDUE_REDIS", "not a URL"), b"");
    let steps = r#"[["print", "a line", 30], ["increment", "n", 2], ["publish", "out", "x"], ["value", 7]]"#;
    let trial = offline(&["try", "plugins/probe.wasm", steps, "--json"]).exits(0).json();
    assert_eq!(
        (&trial["outcome"], &trial["result"], trial["logs"].as_array().unwrap().len()),
        (&json!("done"), &json!([7]), 30)
    );
    assert_eq!(trial["effects"], json!([r#"increment "n" by 2"#, r#"publish to out: [("text", "x")]"#]));
    assert_has!(
        offline(&["try", "probe", r#"[["retry", "busy", 5]]"#]).exits(7).stdout,
        "retry",
        "busy",
        "5 ms",
        "time",
        "MiB"
    );
    assert_has!(offline(&["try", "absent"]).exits(1).stderr, "there is no plugins/absent.wasm");
}

#[test]
fn try_reruns_a_stored_task_and_sends_no_http_unless_live() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&mock.grant());
    let stored = world.run(
        probe(json!([["increment", "n", 1], ["get", "n"], ["http", "POST", mock.url("/")], ["info"]])).id("t"),
        State::Done,
    );
    assert_has!(world.ondue(&["try", "--task", "t"]).exits(7).stdout, "was not sent: pass --live");
    assert_eq!(mock.requests().len(), 1);
    let trial = world.ondue(&["try", "--task", "t", "--live", "--json"]).exits(0).json();
    assert_eq!(
        (&trial["result"][0], &trial["result"][2]["key"], mock.requests().len()),
        (&json!("2"), &json!(stored.idempotency_key), 2)
    );
    assert_eq!(world.ask(json!([["get", "n"]])), json!(["1"]));
}

#[test]
fn check_says_whether_a_plugin_would_load_and_what_it_imports_and_is_granted() {
    let world = World::default();
    world.plugin("hook", "webhook", "allow_http = [\"https://*.example.com\"]");
    assert_has!(
        world.ondue(&["check", "hook"]).exits(0).stdout,
        "hook would load",
        "reach https://*.example.com",
        "wasi:http/outgoing-handler"
    );
    world.write("plugins/hook.toml", "timeout\u{a0}= \"1s\"");
    assert_has!(world.ondue(&["check", "hook"]).exits(1).stderr, "hook.toml:1", "U+00A0");
    world.write("plugins/hook.toml", "[secrets]\nkey = { env = \"NOT_SET_ANYWHERE\" }");
    assert_has!(world.ondue(&["check", "hook"]).exits(1).stderr, "would not load", "the secret key is missing");
    assert_eq!(world.ondue(&["check", "hook", "--json"]).exits(1).json()["loads"], false);
}

#[test]
fn a_rust_plugin_that_opens_nothing_imports_no_files_or_terminals() {
    let world = World::default();
    world.plugin("noop", "noop", "");
    let report = world.ondue(&["check", "noop"]).exits(0).stdout;
    assert_has!(report, "wasi:cli/stderr");
    assert!(!report.contains("wasi:filesystem") && !report.contains("wasi:cli/terminal"), "{report}");
}
