//! Flags, variables and `ondue.toml`; `ondue dev`; and the CLI's manners.

use std::process::Stdio;

use ondue_tests::process::free_port;

use crate::prelude::*;

#[test]
fn a_flag_beats_a_variable_which_beats_the_file_found_by_searching_upward() {
    let world = World::default();
    let settings =
        format!("\u{feff}\r\nredis = \"{}\"\r\n\r\nqueue = \"from-file\"\r\nplugins = \"elsewhere\"\r\n", world.url);
    world.write("ondue.toml", settings);
    world.write("elsewhere/echo.wasm", std::fs::read(component("echo")).unwrap());
    world.write("a/b/file", "");
    let below = |arguments: &[&str]| {
        let mut command = world.command(arguments);
        command
            .current_dir(world.path("a/b"))
            .env_remove("ONDUE_REDIS")
            .env_remove("ONDUE_QUEUE")
            .env("ONDUE_PORT", "tcp://unknown");
        command
    };
    let queue = |command: &mut std::process::Command| Output::of(command, b"").exits(0).json()["queue"].clone();
    assert_eq!(queue(&mut below(&["stats", "--json"])), "from-file");
    assert_eq!(queue(below(&["stats", "--json"]).env("ONDUE_QUEUE", " from-env")), "from-env");
    assert_eq!(queue(below(&["stats", "--json", "--queue", "from-flag"]).env("ONDUE_QUEUE", "from-env")), "from-flag");
    let _daemon = world.spawn(&mut below(&["run"]));
    assert_eq!(Output::of(&mut below(&["add", "echo", "7", "--wait"]), b"").exits(0).stdout, "7\n");
}

#[test]
fn a_wrong_setting_names_its_file_line_and_cause() {
    let world = World::default();
    for (settings, cause) in [
        ("\n\nkeep-done = 5", "ondue.toml:3: unknown setting `keep-done`; the nearest is `keep_done`"),
        ("slots = 4\nlease = 15", "ondue.toml:2: lease: \"15\" is not a duration"),
        ("[queues.a]\nmarker = \"off\"", "ondue.toml:2: unknown field `marker`"),
    ] {
        world.write("ondue.toml", settings);
        assert_has!(world.ondue(&["run"]).exits(1).stderr, cause);
    }
}

#[test]
fn dev_starts_its_own_redis_and_keeps_its_tasks_across_restarts() {
    let world = World::standalone(&[]);
    let (port, here) = (free_port(), |arguments: &[&str]| {
        let mut command = world.command(arguments);
        command.env_remove("ONDUE_REDIS");
        command
    });
    let mut dev = world.spawn(&mut here(&["dev", "--redis", &format!("redis://127.0.0.1:{port}")]));
    dev.wait_for_log("serving");
    assert_logs!(dev, "Started Redis", "Wrote ondue.toml", "/#token=");
    Output::of(&mut here(&["add", "echo", "1", "--id", "kept"]), b"").exits(0);
    dev.stop();
    assert!(std::net::TcpStream::connect(("127.0.0.1", port)).is_err());

    world.plugin("echo", "echo", "");
    let mut dev = world.spawn(&mut here(&["dev"]));
    dev.wait_for_log(r#"task="kept""#);
    dev.process.signal(Signal::HUP);
    assert!(dev.process.wait().success() && std::net::TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn a_closed_pipe_is_quiet_and_does_not_cut_an_add_short() {
    let world = World::default();
    world.write("tasks.jsonl", "{\"executor\": \"echo\"}\n".repeat(5000));
    let with_closed_pipe = |arguments: &[&str]| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = world.command(arguments).stdin(Stdio::null()).stdout(writer).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stderr
    };
    with_closed_pipe(&["add", "--file", "tasks.jsonl"]);
    assert_eq!(world.stats().counts.scheduled, 5000);
    for arguments in [&["list", "--limit", "0", "--json"][..], &["stats"], &["completions", "zsh"]] {
        assert_eq!(with_closed_pipe(arguments), b"");
    }
}

#[test]
fn help_has_examples_and_there_are_completions() {
    let world = World::standalone(&[]);
    assert_has!(world.ondue(&["add", "--help"]).exits(0).stdout, "Examples:", "--in 30m");
    for shell in ["bash", "zsh", "fish"] {
        assert_has!(world.ondue(&["completions", shell]).exits(0).stdout, "dry-run");
    }
}
