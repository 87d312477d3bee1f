//! Times, durations, zones and ids as people type them and as other programs print them.

use ondue_tests::api::Api;

use crate::prelude::*;

/// 2099-03-01T09:00:00Z, a Sunday.
const NINE_UTC: u64 = 4_076_038_800_000;

fn due_ms(output: Output) -> u64 {
    output.exits(0).json()["due_ms"].as_u64().unwrap()
}

#[test]
fn a_time_is_read_as_other_programs_print_it_whatever_the_default_zone() {
    let world = World::default();
    for (text, expected) in [
        ("2027-03-01 09:00:00 UTC", 1_803_891_600_000),
        ("2027-03-01 09:00:00 +0000 UTC", 1_803_891_600_000),
        ("Mon, 01 Mar 2027 09:00:00 GMT", 1_803_891_600_000),
        ("2099-03-01 17:00:00.25 +0800 CST m=+0.000012345", NINE_UTC + 250),
        ("2099-03-01 14:45:00 +0545 +0545", NINE_UTC),
        ("2099-03-01 09:00:00+00:00 UTC", NINE_UTC),
        ("2099-03-01 17:00 UTC +08:00", NINE_UTC),
        ("Sun, 1 Mar 2099 04:00:00 -0500 (EST)", NINE_UTC),
        ("Sun Mar 01 2099 17:00:00 GMT+0800 (China Standard Time)", NINE_UTC),
        ("Sun Mar  1 09:00:00 UTC 2099", NINE_UTC),
        ("March 1, 2099 9:00 AM UTC", NINE_UTC),
        ("Sun Mar 1 10:00:00 2099 +0100", NINE_UTC),
        ("Mar 1, 2099, 5:00\u{202f}PM +08:00", NINE_UTC),
        ("2099-03-01 09:00 (UTC)", NINE_UTC),
        ("2099-03-01 10:00 Europe/Berlin", NINE_UTC),
        ("2099-03-01T10:00[Europe/Berlin]", NINE_UTC),
        ("2099/03/01 18:00", NINE_UTC),
        ("2099-03-01 6:00 pm", NINE_UTC),
    ] {
        assert_eq!(
            due_ms(world.ondue(&["add", "e", "--at", text, "--tz", "Asia/Tokyo", "--json"])),
            expected,
            "{text}"
        );
    }
}

#[test]
fn a_time_that_could_mean_two_things_is_refused_with_the_cause() {
    let world = World::default();
    for (text, cause) in [
        ("2099-03-01 09:00:00 CST", "\"CST\" does not tell the zone"),
        ("Sun, 01 Mar 2099 09:00:00 CET", "\"CET\" does not tell the zone"),
        ("2099-03-01 09:00 (Beijing)", "\"Beijing\" does not tell the zone"),
        ("2099-03-01 09:00 UTC Asia/Tokyo", "two different zones"),
        ("2099-03-01 09:00 Etc/Unknown", "not a time zone"),
        ("2099-03-01 09:00:00 +0800 UTC", "two different offsets"),
        ("2099-03-01 09:00 GMT+8h", "write the offset like"),
        ("Mon, 01 Mar 2099 09:00:00 GMT", "weekday"),
        ("01/03/99 09:00 UTC", "write it like"),
        ("2099-03-01 09:00 tomorrow", "write it like"),
        ("2099-03-01 09:00 Europe/Atlantis", "not a time zone"),
        ("2027-03-14 02:30 America/New_York", "skips"),
        ("2027-11-07T01:30[America/New_York]", "twice"),
    ] {
        assert_has!(world.ondue(&["add", "e", "--at", text]).exits(1).stderr, text, cause);
    }
    assert_eq!(world.stats().counts.scheduled, 0);
}

#[test]
fn a_duration_may_have_a_fraction_of_a_day_or_a_week() {
    let world = World::default();
    for (text, hours) in [("1.5d", 36), ("1.5\u{a0}Days", 36), (".5w", 84), ("P1.5D", 36), ("0.25d, 1.5h 30m", 8)] {
        let before = now_ms();
        let id = world.ondue(&["add", "e", "--in", text, "--expires", text]).exits(0).stdout;
        let (task, expected) = (world.show(id.trim()), hours * 3_600_000);
        assert!((before..=now_ms() + 1).contains(&(task.due_ms - expected)), "{text}");
        assert_eq!(task.expires_ms, Some(task.due_ms + expected), "{text}");
    }
    for (text, cause) in [("1.5 months", "vary"), ("P1.5M", "like"), ("1.5d 3", "like"), ("40000.5d", "100 years")] {
        assert_has!(world.ondue(&["add", "e", "--in", text]).exits(1).stderr, cause);
    }
}

#[test]
fn old_zone_names_work_on_a_system_that_lacks_them() {
    let world = World::default();
    // The system's one zone is a TZif file of version 1, always an hour ahead of UTC. No real database has its name.
    let counts = [0_u32, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    world.write("zones/Test/Ahead", [&b"TZif"[..], &[0; 16], &counts, &3600_i32.to_be_bytes(), b"\0\0ONE\0"].concat());
    let add = |arguments: &[&str]| {
        let mut command = world.command(&["add", "e", "--json"]);
        due_ms(Output::of(command.args(arguments).env("TZDIR", world.path("zones")), b""))
    };
    assert_eq!(add(&["--at", "2099-03-01 10:00", "--tz", "Test/Ahead"]), NINE_UTC);
    assert_eq!(add(&["--at", "2099-03-01 14:30", "--tz", "Asia/Calcutta"]), NINE_UTC);
    assert_eq!(add(&["--at", "2099-03-01 11:00", "--tz", "Europe/Kiev"]), NINE_UTC);
    assert_eq!(add(&["--at", "2099-03-01T16:00[Asia/Saigon]"]), NINE_UTC);
    let mut local = world.command(&["add", "e", "--json", "--at", "2099-03-01 14:30"]);
    assert_eq!(due_ms(Output::of(local.env("TZDIR", world.path("zones")).env("TZ", "Asia/Calcutta"), b"")), NINE_UTC);
}

#[test]
fn a_numeric_id_or_group_with_a_point_or_an_exponent_is_refused() {
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    for (field, number) in [("id", "1001.0"), ("id", "1e3"), ("id", "1.8934567890123457E18"), ("group", "7.0")] {
        let task = format!(r#"{{"executor": "e", "{field}": {number}}}"#);
        let cause = format!("the {field} {number} is a number with a point or an exponent");
        assert_has!(Output::of(&mut world.command(&["add", "--file", "-"]), task.as_bytes()).exits(1).stderr, cause);
        assert_has!(api.call("POST", "/v1/tasks", &task, 400), cause);
    }
    assert_eq!(world.stats().counts.scheduled, 0);
    assert_eq!(api.call("POST", "/v1/tasks", r#"{"executor": "e", "id": "1001.0"}"#, 201)["id"], "1001.0");
}

#[test]
fn an_id_is_either_refused_when_added_or_reachable_over_http() {
    let world = World::default();
    let api = Api::start(&world, &mut world.command(&["run"]));
    for (id, cause) in [(".", "URL"), ("..", "URL"), (" ", "blank"), ("\u{a0}\u{3000}", "blank")] {
        assert_has!(world.ondue(&["add", "e", "--id", id]).exits(1).stderr, cause);
        assert_has!(api.call("POST", "/v1/tasks", &json!({ "executor": "e", "id": id }).to_string(), 400), cause);
        assert_has!(block_on(world.queue.add(task("e", json!(1)).id(id))).unwrap_err(), cause);
    }
    for id in ["...", "../a", "a/..", "/", "%2e", " a ", "a?b#c", "\\", "订单 1"] {
        world.add(task("e", json!(1)).id(id));
        let escaped: String = id.bytes().map(|byte| format!("%{byte:02X}")).collect();
        assert_eq!(api.get(&format!("/v1/tasks/{escaped}"))["id"], id);
    }
}

#[test]
fn a_stored_task_whose_id_add_would_refuse_can_be_shown_and_cancelled() {
    let world = World::default();
    let _daemon = world.daemon(&[]);
    for id in [".", "..", " ", "1001.0"] {
        world.zadd(1, json!({ "triggerExecutor": "absent", "taskId": id }).to_string());
        world.wait_for(id, State::Scheduled);
        assert_eq!(world.ondue(&["show", id, "--json"]).exits(0).json()["id"], id);
        world.ondue(&["cancel", id]).exits(0);
        assert_eq!(world.show(id).state, State::Cancelled);
    }
}
