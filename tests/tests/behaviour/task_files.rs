//! `ondue add --file`.

use std::io::Write;
use std::process::Stdio;

use ondue_tests::process::Process;

use crate::prelude::*;

const LINES: [&str; 4] = [
    r#"{"executor": "echo", "id": "a", "param": {"n": 1893456789012345679, "s": "é"}, "at": "2099-03-01T09:00:00+08:00"}"#,
    r#"{"executor": "echo", "id": 1893456789012345679, "at": 4076010000, "group": "g", "expires": "2 days"}"#,
    r#"{"executor": "echo", "id": "c", "at": "2099-03-01 09:00", "tz": "Asia/Shanghai"}"#,
    r#"{"executor": "echo", "id": "d", "at": 4076010000000, "in": null}"#,
];

#[test]
fn a_file_gives_the_same_tasks_however_it_was_saved() {
    let world = World::default();
    let windows = format!("\u{feff}{}\r\n\r\n", LINES.join("\r\n  \r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [LINES.join("\n").into_bytes(), windows.into_bytes(), utf16] {
        world.write("tasks.jsonl", bytes);
        assert_eq!(world.ondue(&["add", "--file", "tasks.jsonl"]).exits(0).stdout, "a\n1893456789012345679\nc\nd\n");
        assert_eq!(
            world.list(State::Scheduled).iter().map(|task| task.due_ms).collect::<Vec<_>>(),
            [4_076_010_000_000; 4]
        );
        assert_eq!(world.show("a").param.get(), r#"{"n": 1893456789012345679, "s": "é"}"#);
        assert_eq!(world.show("1893456789012345679").expires_ms, Some(4_076_010_000_000 + 2 * 86_400_000));
        world.ondue(&["delete", "--executor", "echo"]).exits(0);
    }
}

#[test]
fn a_bad_line_is_named_with_exactly_what_was_and_was_not_added() {
    let world = World::default();
    let (good, long) =
        ("{\"executor\": \"echo\"}\n", format!(r#"{{"executor": "echo", "param": "{}"}}"#, "x".repeat(3 << 20)));
    let bad: [(&[u8], &str); 8] = [
        (br#"{"executor": "echo", "dealy": "5m"}"#, "unknown field `dealy`"),
        (br#"{"executor": "echo", "in": 30}"#, "in: \"30\" is not a duration"),
        (br#"{"executor": "echo", "in": "1s", "at": 4076010000}"#, "not both"),
        (br#"{"executor": "echo", "at": ""}"#, "at is empty"),
        (br#"{"executor": "echo""#, "EOF"),
        (br#"[{"executor": "echo"}]"#, "one JSON object"),
        (b"{\"executor\": \"echo\", \"param\": \"caf\xe9\"}", "not UTF-8"),
        (long.as_bytes(), "too long"),
    ];
    for (round, (line, cause)) in bad.into_iter().enumerate() {
        world.write("tasks.jsonl", [good.repeat(600).as_bytes(), b"\n", line, b"\n", good.as_bytes()].concat());
        let output = world.ondue(&["add", "--file", "tasks.jsonl"]).exits(1);
        assert_has!(
            output.stderr,
            "tasks.jsonl:602: ",
            cause,
            "added 600 tasks; line 602 and all after it were not added"
        );
        assert_eq!((output.stdout.lines().count(), world.stats().counts.scheduled), (600, 600 * (round as u64 + 1)));
    }
}

#[test]
fn taken_ids_are_skipped_and_reported_and_flags_give_defaults() {
    let world = World::default();
    let lines = "{\"executor\": \"e\", \"id\": \"a\"}\n{\"executor\": \"e\", \"id\": \"a\"}\n{\"executor\": \"e\", \"id\": \"b\", \"group\": \"own\"}";
    let output = Output::of(&mut world.command(&["add", "--file", "-", "--group", "g"]), lines.as_bytes()).exits(3);
    assert_eq!(output.stdout, "a\nb\n");
    assert_has!(output.stderr, "<stdin>:2: exists", "added 2 tasks and skipped 1");
    assert_eq!(["a", "b"].map(|id| world.show(id).group.unwrap()), ["g", "own"]);
}

#[test]
fn a_stream_is_added_as_it_comes_in_constant_memory() {
    let world = World::default();
    let mut add = Process::spawn(
        world.command(&["add", "--file", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()),
    );
    let mut pipe = add.0.stdin.take().unwrap();
    let line = format!("{}\n", json!({ "executor": "e", "id": "same", "replace": true, "param": "x".repeat(10_000) }));
    pipe.write_all(line.as_bytes()).unwrap();
    world.wait_for_counts(|counts| counts.scheduled == 1);
    (0..15_000).for_each(|_| pipe.write_all(line.as_bytes()).unwrap());
    assert!(add.memory("VmHWM") < 75 << 20, "it has read 150 MB and holds {}", add.memory("VmHWM"));
    drop(pipe);
    assert!(add.wait().success());
}
