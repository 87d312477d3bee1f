//! What cron expressions mean, and which are refused.

use jiff::civil::Date;
use ondue::{Cron, Error, Timetable};
use ondue_tests::api::Api;
use proptest::prelude::*;

use crate::prelude::*;

fn cron(expression: &str) -> Cron {
    Cron::new("c", expression, task("e", json!(null)))
}

/// The first three times after Monday 1 March 2027, 00:00 in the cron's zone, without their year and offset.
fn next_three(world: &World, name: &str) -> String {
    let times = world.ondue(&["cron", "next", name, "--after", "2027-03-01 00:00", "--count", "3"]).exits(0).stdout;
    times.lines().map(|time| &time[5..16]).collect::<Vec<_>>().join(" ")
}

#[test]
fn forms_from_other_schedulers_mean_what_they_mean_there() {
    let world = World::default();
    for (expression, times, meaning) in [
        ("@every 90m", "03-01T01:30 03-01T03:00 03-01T04:30", "Every 1 hour 30 minutes"),
        ("0 0 12 * * ? *", "03-01T12:00 03-02T12:00 03-03T12:00", "At 12:00"),
        ("0 0 12 1 1 ? 2098-2099", "01-01T12:00 01-01T12:00", "2098 and 2099"),
        ("0 22-2 * * *", "03-01T01:00 03-01T02:00 03-01T22:00", "0-2, 22, and 23"),
        ("0 21-3/4 * * *", "03-01T01:00 03-01T21:00 03-02T01:00", "1 and 21"),
        ("0 8 * * FRI-MON", "03-01T08:00 03-05T08:00 03-06T08:00", "Sunday, Monday, Friday, and Saturday"),
        ("0 8 1 nov-feb *", "11-01T08:00 12-01T08:00 01-01T08:00", "January, February, November, and December"),
        ("0 15 10 L-2 * ?", "03-29T10:15 04-28T10:15 05-29T10:15", "2 days before the last day of the month"),
        ("0 15 10 ? * FRIL", "03-26T10:15 04-30T10:15 05-28T10:15", "the last Friday"),
        ("0 0 9 * * 2-6", "03-02T09:00 03-03T09:00 03-04T09:00", "Tuesday"),
        ("0 9 1-2 * MON", "03-01T09:00 03-02T09:00 03-08T09:00", "Monday"),
        ("0 0 9 1-7 * +MON", "03-01T09:00 04-05T09:00 05-03T09:00", "if it is also Monday"),
        ("*/60 * * * *", "03-01T01:00 03-01T02:00 03-01T03:00", "minute 0"),
    ] {
        assert_has!(world.ondue(&["cron", "add", "c", expression, "e"]).exits(0).stdout, meaning);
        assert_eq!(next_three(&world, "c"), times, "{expression}");
    }
}

#[test]
fn an_expression_with_two_meanings_is_refused_with_a_way_to_write_each() {
    let world = World::default();
    for (expression, cause, ways) in [
        ("*/90 * * * *", "longer than the minute field", &["@every 90m"][..]),
        ("0 */36 * * *", "longer than the hour field", &["@every 36h"]),
        ("0 0 */45 * *", "longer than the day field", &["@every 45d"]),
        ("0/120 * * * * ?", "longer than the second field", &["@every 120s"]),
        ("0 0 1 */18 *", "longer than the month field", &[]),
        ("0 0 9 ? * 2-6", "Quartz", &["0 0 9 ? * MON-FRI", "0 0 9 ? * TUE-SAT"]),
        ("0 15 10 ? * 6L", "Quartz", &["0 15 10 ? * FRIL", "0 15 10 ? * SATL"]),
        ("0 0 9 ? * 1,6#3 *", "Quartz", &["0 0 9 ? * SUN,FRI#3 *", "0 0 9 ? * MON,SAT#3 *"]),
        ("0 0 9 * * */2", "Spring", &["0 0 9 * * MON,WED,FRI,SUN", "0 0 9 * * SUN,TUE,THU,SAT"]),
        ("0 9 */1 * MON", "Vixie", &["0 9 * * MON", "0 9 * * *"]),
        ("0 9 */2 * MON", "Vixie", &["0 9 */2 * +MON", "0 9 1-31/2 * MON"]),
        ("0 9 1 * */2", "Vixie", &["0 9 1 * +*/2", "0 9 1 * 0-6/2"]),
        ("0 0 9 1-7 * MON", "Spring", &["0 0 9 1-7 * +MON", "0 9 1-7 * MON"]),
        ("5 0 9 1-7 * MON", "two crons", &["5 0 9 1-7 * +MON", "5 0 9 1-7 * *", "5 0 9 * * MON"]),
        ("0 0 9 1 1 ? */4", "2028/4", &[]),
    ] {
        let refusal = world.ondue(&["cron", "add", "bad", expression, "e"]).exits(1).stderr;
        assert_has!(refusal, cause);
        assert_eq!(suggestions(&refusal), ways, "{refusal}");
        ways.iter().for_each(|way| cron(way).check().unwrap());
    }
    assert!(block_on(world.queue.crons()).unwrap().is_empty());
}

/// What a refusal has between backticks.
fn suggestions(refusal: &str) -> Vec<&str> {
    refusal.split('`').skip(1).step_by(2).collect()
}

#[test]
fn a_mistake_in_an_expression_is_named() {
    let world = World::default();
    for (expression, cause) in [
        ("* * * *", "it has 4"),
        ("0 24 * * *", "the hour 24 is not within 0-23"),
        ("0 9 * * MONDAY", "a name like MON"),
        ("0 12 * * ? *", "seconds come first"),
        ("0 0 9 L-3W * ?", "L-n"),
        ("0 0 9 L-30 * ?", "L-n"),
        ("@every 90", "needs a unit"),
        ("@every 1500ms", "whole number of seconds"),
        ("@every 0", "at least one"),
        ("@fortnightly", "@every"),
        ("0 0 9 1 1 ? 2020", "never occurs"),
        ("CRON_TZ=Mars/Olympus 0 9 * * *", "not a time zone"),
    ] {
        assert_has!(world.ondue(&["cron", "add", "bad", expression, "e"]).exits(1).stderr, cause);
    }
}

#[test]
fn a_zone_in_the_expression_applies_and_another_beside_it_is_refused() {
    let world = World::default();
    let tokyo = "CRON_TZ=Asia/Tokyo 0 9 * * *";
    for tz in [&[][..], &["--tz", "asia/tokyo"]] {
        let added = world.ondue(&[&["cron", "add", "c", tokyo, "e"], tz].concat()).exits(0).stdout;
        assert_eq!(added.matches("T09:00:00+09:00").count(), 3, "{added}");
        assert_has!(added, "At 09:00 (Asia/Tokyo)");
    }
    assert_has!(world.ondue(&["cron", "add", "c", tokyo, "e", "--tz", "UTC"]).exits(1).stderr, "Asia/Tokyo", "UTC");

    let api = Api::start(&world, &mut world.command(&["run"]));
    let put = |body: Value, status| api.call("PUT", "/v1/crons/h", &body.to_string(), status);
    let stored = put(json!({ "expression": "TZ=Asia/Tokyo @daily", "executor": "e" }), 200);
    assert_eq!((&stored["tz"], &stored["meaning"]), (&json!("Asia/Tokyo"), &json!("At 00:00")));
    put(json!({ "expression": tokyo, "executor": "e", "tz": "Europe/Berlin" }), 400);
    put(json!({ "expression": "*/90 * * * *", "executor": "e" }), 400);
}

#[test]
fn a_cron_of_the_first_release_keeps_its_meaning_fires_and_can_be_added_again() {
    let world = World::default();
    world.redis().run(("HSET", world.key("meta"), "format", 1));
    let old = [
        ("step", "*/90 * * * *", "03-01T01:00 03-01T02:00 03-01T03:00"),
        ("numbers", "0 0 9 ? * 2-6", "03-02T09:00 03-03T09:00 03-04T09:00"),
        ("star", "0 9 */1 * MON", "03-01T09:00 03-02T09:00 03-03T09:00"),
        ("either", "0 0 9 1-2 * MON", "03-01T09:00 03-02T09:00 03-08T09:00"),
    ];
    for (name, expression, times) in old {
        // As in tests/format-1/dump.jsonl.
        let rest = r#""tz":"UTC","missed":"latest","executor":"e","param":null"#;
        let definition = format!(r#"{{"name":"{name}","expression":"{expression}",{rest}}}"#);
        world.redis().run(("HSET", world.key("crons"), name, definition));
        world.redis().run(("ZADD", world.key("cron-times"), 3_600_000, name));
        assert_eq!(next_three(&world, name), times);

        let again = world.ondue(&["cron", "add", name, expression, "e", "--json"]).exits(0);
        assert_eq!(again.json()["next_ms"], 3_600_000);
        assert_has!(again.stderr, "keeps its meaning", "unclear");
        assert_has!(world.ondue(&["cron", "add", name, expression, "another"]).exits(1).stderr, "unclear");
    }
    let _daemon = world.daemon(&[]);
    for (name, ..) in old {
        let is_its = |task: &Task| task.id.starts_with(&format!("cron:{name}:"));
        until("an occurrence", || world.list(State::Scheduled).iter().any(is_its));
    }
}

#[test]
fn an_expression_that_older_daemons_cannot_read_is_refused_while_they_serve() {
    let world = World::default();
    world.redis().run(("HSET", world.key("meta"), "format", 1));
    world.redis().run(("ZADD", world.key("daemons"), now_ms() + 3_600_000, "older"));
    for expression in ["@every 90m", "0 22-2 * * *", "0 0 12 * * ? *", "TZ=UTC 0 9 * * *", "0 15 10 L-2 * ?"] {
        assert_eq!(block_on(world.queue.set_cron(&cron(expression))), Err(Error::OlderFormat), "{expression}");
    }
    assert_has!(world.ondue(&["cron", "add", "c", "@every 90m", "e"]).exits(1).stderr, "cannot read this expression");
    assert_eq!(block_on(world.queue.set_cron(&cron("0 9 * * MON-FRI"))), Ok(false));

    world.redis().run(("DEL", world.key("daemons")));
    assert_eq!(block_on(world.queue.set_cron(&cron("@every 90m"))), Ok(true));
    // An older daemon that comes back now refuses the queue, rather than passing over the cron.
    assert_eq!(world.redis().call::<u32>(("HGET", world.key("meta"), "format")), 2);
}

/// A field's text, and the values that it stands for. Its ranges may wrap.
fn field(min: i8, length: i8) -> impl Strategy<Value = (String, Vec<i8>)> {
    let entry = (0..length, 0..length, 1..5_usize).prop_map(move |(first, more, step)| {
        let value = |offset: i8| min + (first + offset) % length;
        (format!("{}-{}/{step}", value(0), value(more)), (0..=more).step_by(step).map(value).collect::<Vec<_>>())
    });
    let list = prop::collection::vec(entry, 1..3).prop_map(|entries| {
        let (texts, values): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        (texts.join(","), values.concat())
    });
    prop_oneof![1 => Just(("*".to_owned(), (min..min + length).collect())), 2 => list]
}

const NEARLY_A_FIELD: &str =
    r"\*|\*|\*|\?|[1-7]|[+]?([*?L]|[0-9]{1,2}|MON|SUN|DEC|é)(-([0-9]|SUN|FRI))?(/[0-9]{1,5})?(L|W|#[0-9])?";

fn midnight_ms(date: Date) -> u64 {
    jiff::tz::Offset::UTC.to_timestamp(date.into()).unwrap().as_millisecond() as u64
}

fn times_between(timetable: &Timetable, after: u64, until: u64) -> Vec<u64> {
    timetable.times_after(after).take_while(|ms| *ms <= until).collect()
}

proptest! {
    #![proptest_config(seeded(300))]

    /// The oracle looks at every minute of two weeks.
    #[test]
    fn five_fields_match_the_minutes_that_they_list(
        minute in field(0, 60), hour in field(0, 24), day in field(1, 31), month in field(1, 12),
        weekday in field(0, 7), start in 0..730_i64,
    ) {
        let cron = cron(&format!("{} {} {} {} {}", minute.0, hour.0, day.0, month.0, weekday.0));
        prop_assert_eq!(cron.check(), Ok(()));
        let first = jiff::civil::date(2027, 1, 1) + jiff::SignedDuration::from_hours(24 * start);
        let dates = std::iter::successors(Some(first), |date| date.tomorrow().ok()).take(14).filter(|date| {
            let matches = [day.1.contains(&date.day()), weekday.1.contains(&date.weekday().to_sunday_zero_offset())];
            let needed = if day.0 == "*" || weekday.0 == "*" { 2 } else { 1 };
            month.1.contains(&date.month()) && matches.iter().filter(|matches| **matches).count() >= needed
        });
        let is_listed = |at: &u64| hour.1.contains(&((at / 60) as i8)) && minute.1.contains(&((at % 60) as i8));
        let minutes = |date| (0..1440).filter(is_listed).map(move |at| midnight_ms(date) + at * 60_000);
        let after = midnight_ms(first) - 1;
        let times = times_between(&cron.timetable().unwrap(), after, after + 14 * 86_400_000);
        prop_assert_eq!(times, dates.flat_map(minutes).collect::<Vec<_>>());
    }

    /// The periods start and end around a change of the clocks, and often within the hour that it skips or repeats.
    #[test]
    fn counting_occurrences_agrees_with_listing_them(
        second in "0|0,30|59", minute in field(0, 60), hour in field(0, 24), day in "\\*|\\*|L-3|1-15",
        zone in "Europe/Berlin|America/New_York|Australia/Lord_Howe|America/Santiago", change in 0..2_usize,
        start in prop_oneof![-9..9_i64, -4000..4000_i64, -100_000..0_i64],
        length in prop_oneof![0..8000_u64, 0..200_000_u64],
    ) {
        let timetable = cron(&format!("{second} {} {} {day} * *", minute.0, hour.0)).zone(zone).timetable().unwrap();
        let change = timetable.zone.following("2027-01-01T00:00:00Z".parse().unwrap()).nth(change).unwrap();
        let after = (change.timestamp().as_millisecond() + start * 999) as u64;
        let until = after + length * 999;
        prop_assert_eq!(timetable.count(after, until), times_between(&timetable, after, until).len() as u64);
    }

    #[test]
    fn any_text_is_refused_or_has_a_meaning_and_times_that_rise(
        fields in prop::collection::vec(NEARLY_A_FIELD, 5..8),
    ) {
        let cron = cron(&fields.join(" "));
        if let Err(refusal) = cron.check() {
            for way in suggestions(&refusal.0) {
                prop_assert!(way.starts_with("@every") || self::cron(way).timetable().is_ok(), "{refusal}");
            }
        }
        if let Ok(timetable) = cron.timetable() {
            prop_assert!(!timetable.meaning().is_empty());
            prop_assert!(timetable.times_after(1_800_000_000_000).take(3).is_sorted_by(|a, b| a < b));
        }
    }
}

#[test]
fn a_stored_cron_in_the_unknown_zone_keeps_to_utc_and_a_new_one_is_refused() {
    let world = World::default();
    let definition =
        r#"{"name":"old","expression":"0 9 * * *","tz":"Etc/Unknown","missed":"latest","executor":"e","param":null}"#;
    world.redis().run(("HSET", world.key("crons"), "old", definition));
    assert_eq!(next_three(&world, "old"), "03-01T09:00 03-02T09:00 03-03T09:00");
    let add = |name| world.ondue(&["cron", "add", name, "0 9 * * *", "e", "--tz", "Etc/Unknown"]);
    add("old").exits(0);
    assert_has!(add("new").exits(1).stderr, "not a time zone");
}
