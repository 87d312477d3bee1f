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
        (br#"{"executor": "echo""#, "expected `,` or `}` at line 603 column 1"),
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
fn indented_objects_are_read_and_their_params_arrive_as_written() {
    let world = World::default();
    let param = "{\n    \"n\": 1.50,\n\n    \"s\": \"}\\\"\"\n  }";
    let indented = format!("{{\n  \"executor\": \"e\",\n  \"id\": \"a\",\n  \"param\": {param}\n}}\n");
    let file = [&indented, "{\"executor\": \"e\", \"id\": \"b\"}\n", "{\"id\": \"a\",\n\"executor\": \"e\"}"].concat();
    let output = Output::of(&mut world.command(&["add", "--file", "-"]), file.as_bytes()).exits(3);
    assert_eq!((output.stdout.as_str(), world.show("a").param.get()), ("a\nb\n", param));
    assert_has!(output.stderr, "<stdin>:11: exists");
}

#[test]
fn a_mistake_in_an_indented_object_is_named_by_its_line_in_the_file() {
    let world = World::default();
    let endless = format!("{{\n\"param\": [\n{}", "1,\n".repeat(1 << 20));
    for (bad, causes) in [
        ("{\n  \"executor\": \"e\",\n  \"dealy\": 1\n}\n", ["unknown field `dealy`", "at line 6 column 9"]),
        ("{\n  \"executor\": \"e\"\n  \"id\": 1\n}\n", ["expected `,` or `}`", "at line 6 column 3"]),
        ("{\n  \"executor\": \"e\"\n},\n", ["at line 6 column 2", "with no comma"]),
        ("{\n  \"executor\": \"e\"\n", ["EOF", "at line 5"]),
        ("[\n  {\n", ["not an array", "jq '.[]'"]),
        (&endless, ["too long", "1 MiB"]),
    ] {
        world.write("tasks.json", ["{\n  \"executor\": \"e\"\n}\n", bad].concat());
        let stderr = world.ondue(&["add", "--file", "tasks.json"]).exits(1).stderr;
        assert_has!(stderr, "tasks.json:4: ", causes[0], causes[1], "added 1 task; line 4 and all after it were not");
    }
}

#[test]
fn a_task_does_not_wait_for_the_end_of_the_indented_object_after_it() {
    let world = World::default();
    let mut add = Process::spawn(
        world.command(&["add", "--file", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()),
    );
    let mut pipe = add.0.stdin.take().unwrap();
    pipe.write_all(b"{\n  \"executor\": \"e\"\n}\n{\n  \"executor\": \"e\"\n").unwrap();
    world.wait_for_counts(|counts| counts.scheduled == 1);
    pipe.write_all(b"}\n").unwrap();
    world.wait_for_counts(|counts| counts.scheduled == 2);
    drop(pipe);
    assert!(add.wait().success());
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
