//! The producers' sorted set.

use ondue::queue::intake::DueMember;

use crate::prelude::*;

fn member(id: &str) -> String {
    json!({ "triggerExecutor": "probe", "taskId": id, "param": [["publish", "order", "$id"]] }).to_string()
}

fn read_members(world: &World, due_by_ms: u64, most: usize) -> Vec<DueMember> {
    block_on(world.queue.due_members(due_by_ms, most)).unwrap().members
}

/// Returns how many tasks that made.
fn take(world: &World, members: &[DueMember]) -> u64 {
    let stored = || world.redis().call::<u64>(("HLEN", world.key("tasks")));
    let before = stored();
    block_on(world.queue.take_and_claim(members, &[], HOUR)).unwrap();
    stored() - before
}

#[test]
fn a_member_stays_in_the_set_until_it_is_due_so_zrem_cancels_and_zadd_moves() {
    let (world, _daemon) = World::with_probe("allow_publish = [\"order\"]");
    let soon = now_ms() + 700;
    ["removed", "put-off", "kept"].iter().for_each(|id| world.zadd(soon, member(id)));
    world.zadd(now_ms() / 1000 + 3600, member("hastened"));
    world.redis().run(("ZREM", "ondue", member("removed")));
    world.zadd(soon + 3_600_000, member("put-off"));
    world.zadd(soon / 1000, member("hastened"));
    world.wait_for("kept", State::Done);
    world.wait_for("hastened", State::Done);

    let stats = world.stats();
    assert_eq!((stats.counts.done, stats.counts.incoming, stats.executors["probe"].counts.incoming), (2, 1, 1));
    let listed = world.ondue(&["list", "--state", "incoming", "--json"]).json();
    assert_eq!((&listed["id"], &listed["due_ms"]), (&json!("put-off"), &json!(soon + 3_600_000)));
}

#[test]
fn a_member_whose_score_changed_after_it_was_read_is_not_taken() {
    let world = World::default();
    world.zadd(5, member("a"));
    let members = read_members(&world, now_ms(), 9);
    world.zadd(now_ms() + 60_000, member("a"));
    assert_eq!(take(&world, &members), 0);
    world.zadd(5, member("a"));
    assert_eq!([take(&world, &members), take(&world, &members)], [1, 0]);
}

#[test]
fn an_intake_that_comes_too_early_takes_nothing() {
    let (world, due) = (World::default(), now_ms() + 3_600_000);
    world.zadd(due, member("a"));
    let members = read_members(&world, due, 9);
    assert_eq!((members.len(), take(&world, &members), world.stats().counts.incoming), (1, 0, 1));
}

#[test]
fn a_member_that_is_not_yet_due_is_shown_and_changed_by_its_id() {
    let (world, _daemon) = World::with_probe("allow_publish = [\"order\"]");
    let later = now_ms() + 3_600_000;
    // Several steps of the search, and members whose text has the ids that are looked for.
    let others = (0..9000).map(|n| (later - 9000 + n, member(&format!("moved-cancelled-deleted-{n}"))));
    world.redis().run(("ZADD", "ondue", others.collect::<Vec<_>>()));
    world.zadd(later, member("moved"));
    world.zadd(later / 1000, json!(member("deleted")).to_string());
    let escaped = r#"{"triggerExecutor": "probe", "taskId": "cancelled \u8ba2\/1", "param": []}"#;
    world.zadd(later, escaped);
    world.zadd(later + 1, escaped.replace("[]", "[ ]"));

    let shown = world.ondue(&["show", "moved", "--json"]).exits(0).json();
    assert_eq!(
        (&shown["state"], &shown["due_ms"], &shown["member"]),
        (&json!("incoming"), &json!(later), &json!(member("moved")))
    );
    assert_has!(world.ondue(&["retry", "moved"]).exits(1).stderr, "has not run yet");
    assert_eq!(world.ondue(&["cancel", "cancelled 订/1", "--json"]).exits(0).json()["was"], "incoming");
    assert_eq!(world.show("cancelled 订/1").state, State::Cancelled);
    assert_eq!(world.ondue(&["delete", "deleted"]).exits(0).stdout, "deleted deleted, which was incoming\n");
    world.ondue(&["show", "deleted"]).exits(4);

    world.ondue(&["move", "moved", "--at", "2099-01-01T00:00:00Z"]).exits(0);
    assert_eq!(world.redis().call::<f64>(("ZSCORE", "ondue", member("moved"))), 4_070_908_800_000.0);
    world.ondue(&["move", "moved", "--in", "200ms"]).exits(0);
    assert_eq!(block_on(world.queue.wait("moved")).unwrap().unwrap().state, State::Done);
    assert_eq!(world.stats().counts.incoming, 9000);
}

#[test]
fn members_obey_the_limits_of_their_executor() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &format!("concurrency = 2\n{}", mock.grant()));
    let _daemon = world.daemon(&[]);
    let member = |n| json!({ "triggerExecutor": "probe", "n": n, "param": [at_gate(&mock)] }).to_string();
    (0..6).for_each(|n| world.zadd(1, member(n)));
    mock.wait_for_open(2);
    assert_eq!(world.wait_for_counts(|counts| counts.incoming == 0).running, 2);
    mock.open_gate();
    assert_eq!((world.drain().done, mock.seen().most_open), (6, 2));
}

#[test]
fn seconds_and_milliseconds_in_one_set_are_taken_in_due_order() {
    let world = World::default();
    world.plugin("probe", "probe", "allow_publish = [\"order\"]");
    let first = now_ms() / 1000 - 2000;
    let ids: Vec<String> = (0..1200).map(|n| format!("{n:04}")).collect();
    let members = (0..1200_u64).map(|n| {
        let member = json!({ "triggerExecutor": "probe", "taskId": ids[n as usize], "group": "g", "param": [["publish", "order", "$id"]] });
        ((first + n) * if n % 7 == 0 { 1 } else { 1000 }, member.to_string())
    });
    world.redis().run(("ZADD", "ondue", members.collect::<Vec<_>>()));
    let _daemon = world.daemon(&[]);
    world.drain();
    assert_eq!(world.published("order"), ids);
}

#[test]
fn a_member_that_cannot_be_decoded_is_dead_with_its_bytes_and_blocks_nothing() {
    let (world, daemon) = World::with_probe("allow_publish = [\"order\"]");
    let with_param = |bytes| json!({ "triggerExecutor": "probe", "param": "x".repeat(bytes) }).to_string().into_bytes();
    let bad: [(Vec<u8>, &str); 10] = [
        (b"order:42".into(), "not valid JSON"),
        (b"".into(), "empty"),
        (b"\xff\xfe\x00".into(), "not UTF-8"),
        (br#"["probe", 1]"#.into(), "not a JSON object"),
        (br#"{"param": 1}"#.into(), "no triggerExecutor"),
        (br#"{"triggerExecutor": {}}"#.into(), "triggerExecutor must be a string"),
        (br#"{"triggerExecutor": "../../etc/passwd"}"#.into(), "not a valid name"),
        (br#"{"triggerExecutor": "probe", "expires": 30}"#.into(), "needs a unit"),
        (with_param(1 << 20), "param is 1048578 bytes, over the limit"),
        (with_param(5 << 20), "over the limit of 4194304"),
    ];
    bad.iter().for_each(|(bytes, _)| world.zadd("-inf", bytes));
    world.zadd(1, member("good"));
    world.wait_for("good", State::Done);
    let dead = world.list(State::Dead);
    assert_eq!(dead.len(), bad.len());
    for (bytes, reason) in &bad {
        let task = dead.iter().find(|task| task.member.as_ref().unwrap().bytes == *bytes).expect(reason);
        assert_has!(error(task), *reason);
    }
    assert_has!(
        world.ondue(&["list", "--state", "dead", "--json"]).stdout,
        r#""member_base64":"//4A""#,
        r#""member":"order:42""#
    );
    assert_has!(world.ondue(&["retry", &dead[0].id]).exits(1).stderr, "could not be decoded");
    assert_logs!(daemon, "could not be decoded");
}

#[test]
fn a_message_follows_the_rules_of_add() {
    let (world, _daemon) = World::with_probe("");
    world.add(probe(json!([])).id("1893456789012345679").due(HOUR));
    world.zadd(1, r#"{"triggerExecutor": "probe", "taskId": 1893456789012345679, "param": []}"#);
    world.zadd(1, r#"{"triggerExecutor": "probe", "taskId": "stale", "expires": "1h", "param": []}"#);
    let message = r#"{"triggerExecutor": "probe", "taskId": "fine", "group": "g", "own": 1, "param": [["info"]]}"#;
    world.zadd(1, message);
    let info = &result(&world.wait_for("fine", State::Done))[0];
    assert_eq!((&info["group"], &info["message"]), (&json!("g"), &json!(message)));
    assert_has!(error(&world.wait_for("stale", State::Dead)), "expired");
    assert_has!(error(&world.list(State::Cancelled)[0]), "duplicate", "1893456789012345679");
    assert_eq!(world.show("1893456789012345679").state, State::Scheduled);
}

#[test]
fn a_score_in_microseconds_is_reported_and_left_alone() {
    let (world, daemon) = World::with_probe("");
    world.zadd(now_ms() * 1000, member("micro"));
    daemon.wait_for_log("micro- or nanoseconds");
    assert_has!(world.ondue(&["stats"]).stderr, "1 member scored in micro- or nanoseconds");
    assert_eq!(world.stats().counts.incoming, 1);
    assert_eq!(world.ondue(&["list", "--json"]).json()["id"], "micro");
}

#[test]
fn intake_does_not_wait_for_a_free_slot() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &mock.grant());
    let _daemon = world.daemon(&["--slots", "1"]);
    world.add(probe(json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    (0..20).for_each(|n| world.zadd(1, member(&n.to_string())));
    assert_eq!(world.wait_for_counts(|counts| counts.incoming == 0).scheduled, 20);
}

#[test]
fn a_fractional_score_is_taken_whatever_protocol_the_url_asks_for() {
    let world = World::default();
    world.zadd("1700000000.123", member("a"));
    let _daemon = world.daemon(&["--redis", &format!("{}?protocol=resp3", world.url)]);
    assert_eq!(world.wait_for("a", State::Scheduled).due_ms, 1_700_000_000_123);
}
