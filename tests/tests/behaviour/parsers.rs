//! Properties of the parsers that users' bytes reach.

use std::collections::BTreeMap;

use ondue::Member;
use ondue::task::file::TaskFile;
use ondue::task::request::{Defaults, TaskRequest};
use ondue::task::time::{parse_duration, parse_time, parse_zone, rfc3339, zoned};
use ondue::task::traceparent;
use proptest::prelude::*;
use serde_json::value::RawValue;

use crate::prelude::*;

/// JSON text with odd spacing and numbers that a double would round.
fn json_text() -> impl Strategy<Value = String> {
    let string = any::<String>().prop_map(|text| json!(text).to_string());
    let leaf = prop_oneof![
        string.clone(),
        "-?[1-9][0-9]{0,30}(\\.[0-9]{1,5}0)?([eE][+-]?[0-9]{1,3})?",
        "null|true",
        Just(r#""\ud83c\udf89\u0000""#.to_owned())
    ];
    leaf.prop_recursive(3, 20, 4, move |inner| {
        let fields = prop::collection::vec(
            (string.clone(), inner.clone()).prop_map(|(name, value)| format!("{name} :{value}")),
            0..4,
        );
        prop_oneof![
            prop::collection::vec(inner, 0..4).prop_map(|items| format!("[ {}]", items.join(",\n"))),
            fields.prop_map(|fields| format!("{{{}\t}}", fields.join(" , "))),
        ]
    })
}

fn java_stream(text: &str, long: bool) -> Vec<u8> {
    let text = cesu8::to_java_cesu8(text);
    let length = (text.len() as u64).to_be_bytes();
    [&b"\xAC\xED\x00\x05"[..], if long { b"\x7C" } else { b"\x74" }, if long { &length } else { &length[6..] }, &text]
        .concat()
}

fn decode(bytes: Vec<u8>) -> Result<ondue::task::member::Message, ondue::Invalid> {
    Member { bytes, score: 0.0 }.decode()
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn encoding_then_decoding_a_member_gives_the_same_param(param in json_text()) {
        let message = format!(r#"{{"uniqueKey":"🎉\u0000","param":{param},"triggerExecutor":"e"}}"#);
        let escaped: String = message.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
        let encodings = [message.clone().into(), json!(message).to_string().into(), format!("\"{escaped}\"").into(), java_stream(&message, false), java_stream(&message, true)];
        for bytes in encodings {
            let decoded = decode(bytes).unwrap();
            prop_assert_eq!((decoded.task.param.get(), &decoded.text), (param.as_str(), &message));
        }
    }

    #[test]
    fn any_damage_to_a_member_gives_a_valid_task_or_a_reason(
        param in json_text(),
        java in any::<bool>(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        cut in any::<prop::sample::Index>(),
        noise in any::<Vec<u8>>(),
    ) {
        let message = format!(r#"{{"triggerExecutor":"e","expires":"1h","taskId":1,"param":{param}}}"#);
        let mut bytes = if java { java_stream(&message, false) } else { message.into_bytes() };
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        for bytes in [bytes[..cut.index(bytes.len())].to_vec(), bytes, [b"\xAC\xED\x00\x05\x7C", &noise[..]].concat(), noise] {
            match decode(bytes) {
                Ok(message) => {
                    // What it says of the task is what another reading of the same text finds.
                    let fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(&message.text).unwrap();
                    let text = |name: &str| Some(fields.get(name)?.get().trim_matches('"'));
                    let any_case = |name: &str| fields.keys().find(|key| key.eq_ignore_ascii_case(name));
                    prop_assert_eq!(Some(message.task.executor.as_str()), text(any_case("triggerExecutor").unwrap()));
                    prop_assert_eq!(message.task.id.as_deref(), text("taskId"));
                    prop_assert_eq!(message.task.param.get(), any_case("param").map_or("null", |key| fields[key].get()));
                }
                Err(reason) => prop_assert!((1..2000).contains(&reason.0.len())),
            }
        }
    }

    #[test]
    fn a_time_that_ondue_prints_reads_back_the_same(ms in 0..7_000_000_000_000_u64, zone in "UTC|Asia/Kathmandu|America/St_Johns|Australia/Lord_Howe") {
        prop_assert_eq!(parse_time(&rfc3339(ms, &parse_zone(&zone).unwrap()), None), Ok(ms));
    }

    #[test]
    fn any_text_for_a_time_gives_a_valid_task_or_a_reason(text in "[-+0-9:. TZPdhmsyew]{0,24}|\\PC{0,12}|[0-9]{1,25}[a-z]{1,2}") {
        let defaults = Defaults { zone: parse_zone("Europe/Berlin").ok(), ..Defaults::default() };
        for field in ["in", "at", "expires"] {
            match TaskRequest::parse(&json!({ "executor": "e", field: text }).to_string()).unwrap().into_task(&defaults) {
                Ok(task) if text.is_empty() => prop_assert_eq!((task.when, task.expires), (When::NOW, None)),
                Ok(task) => {
                    // Only that field is set, and only by text that has a number, and for a duration a unit.
                    prop_assert_eq!((matches!(task.when, When::AtMs(_)), task.expires.is_some()), (field == "at", field == "expires"));
                    prop_assert!(text.contains(|c: char| c.is_ascii_digit()));
                    let is_zero = !text.contains(|c| ('1'..='9').contains(&c));
                    prop_assert!(field == "at" || is_zero || text.contains(char::is_alphabetic));
                    prop_assert!(field != "in" || is_zero == (task.when == When::NOW));
                }
                Err(reason) => prop_assert!(reason.0.contains(field) || reason.0.contains("time"), "{}", reason),
            }
        }
    }

    #[test]
    fn a_duration_is_the_sum_of_its_parts(days in 0..400_u64, minutes in 0..500_u64, millis in 0..5000_u64) {
        let expected = ms(days * 86_400_000 + minutes * 60_000 + millis);
        prop_assert_eq!(parse_duration(&format!("{days} days {minutes}m{millis}ms")), Ok(expected));
    }

    #[test]
    fn a_fraction_of_a_day_is_exact(thousandths in 0..400_000_u64, unit in "d| days?|D", hours in 0..50_u64) {
        let text = format!("{}.{:03}{unit} {hours}h", thousandths / 1000, thousandths % 1000);
        prop_assert_eq!(parse_duration(&text), Ok(ms(thousandths * 86_400 + hours * 3_600_000)));
    }

    #[test]
    fn a_time_with_an_offset_reads_back_the_same_in_each_form(
        seconds in 500_000_000..7_000_000_000_u64,
        zone in "UTC|Asia/Kathmandu|Asia/Shanghai|America/Chicago|America/St_Johns|Australia/Lord_Howe",
        form in prop::sample::select(&[
            "%Y-%m-%d %H:%M:%S %z %Z",
            "%Y-%m-%d %-H:%M:%S%:z",
            "%a, %d %b %Y %H:%M:%S %z (%Z)",
            "%a %b %d %Y %H:%M:%S GMT%z (Some Standard Time)",
            "%a %b %e %H:%M:%S %Y %z",
            "%b %-d, %Y, %-I:%M:%S %p %:z",
            "%Y/%m/%d %I:%M:%S %P %z",
        ][..]),
    ) {
        let text = zoned(seconds * 1000, &parse_zone(&zone).unwrap()).strftime(form).to_string();
        prop_assert_eq!(parse_time(&text, parse_zone("Europe/Berlin").ok().as_ref()), Ok(seconds * 1000), "{}", text);
    }

    #[test]
    fn no_words_after_a_time_of_day_make_it_fall_back_to_the_default_zone(
        text in "(2027-03-01|Mon, 1 Mar 2027) 9:00( (UTC|GMT\\+0800|[-+]0[0-9]00|[A-Z]{3,4}|Asia/Tokyo|\\([a-zé]{0,3}\\)|[é:/+]|m=1)){1,3}",
    ) {
        let [here, there] = ["Europe/Berlin", "America/Lima"].map(|zone| parse_time(&text, parse_zone(zone).ok().as_ref()));
        prop_assert!(here == there || text.ends_with("9:00 m=1"), "{}", text);
    }

    #[test]
    fn a_task_file_gives_each_param_and_line_however_it_is_laid_out_and_read(
        tasks in prop::collection::vec((json_text(), "( |\n|\r\n|\n\n\t)?", "\n|\r\n|\n \n"), 0..5),
        buffer_bytes in 1..200_usize,
    ) {
        let (mut text, mut expected) = (String::new(), Vec::new());
        for (param, gap, end) in tasks {
            expected.push((text.matches('\n').count() as u64 + 1, param.clone()));
            text += &format!(r#"{{{gap}"param":{gap}{param}{gap},"executor":"e"{gap}}}{end}"#);
        }
        let mut file = TaskFile::new(std::io::BufReader::with_capacity(buffer_bytes, text.as_bytes()), Defaults::default());
        let read = std::iter::from_fn(|| file.next_task(&mut || {}));
        prop_assert_eq!(read.map(|(line, task)| (line, task.unwrap().param.get().to_owned())).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_field_beside_those_of_a_member_changes_nothing_of_its_task(
        name in "(?i)params?|trigger[-_]?executor|task[-_]?id|group|expires|unique[-_]?key|[a-z]{1,8}",
        value in json_text(),
        comes_first in any::<bool>(),
    ) {
        prop_assume!(!["param", "triggerExecutor", "taskId", "group", "expires", "uniqueKey", "topic"].contains(&name.as_str()));
        let (usual, own) = (r#""triggerExecutor":"e","param":1"#, format!(r#""{name}":{value}"#));
        let member = if comes_first { format!("{{{own},{usual}}}") } else { format!("{{{usual},{own}}}") };
        let task = decode(member.into()).unwrap().task;
        prop_assert_eq!((&*task.executor, task.param.get(), task.id, task.group, task.expires), ("e", "1", None, None, None));
    }

    #[test]
    fn a_traceparent_that_is_passed_on_is_valid_and_names_the_same_span(
        text in "(00|01|ff|0F)-(0{32}|[0-9a-f]{31,32}|[0-9A-F]{32})-(0{16}|[0-9a-f]{16,17})-[0-9a-g]{2}(-.{0,3}|.)?|\\PC{0,60}",
    ) {
        let parts: Vec<&str> = text.trim_ascii().split('-').collect();
        let number = |at: usize, digits: usize| {
            let part = parts.get(at).filter(|part| part.len() == digits && **part == part.to_lowercase())?;
            u128::from_str_radix(part, 16).ok()
        };
        let expected = match (number(0, 2), number(1, 32), number(2, 16), number(3, 2)) {
            (Some(0), Some(1..), Some(1..), Some(_)) if parts.len() == 4 => Some(parts.join("-")),
            (Some(1..255), Some(1..), Some(1..), Some(flags)) => Some(format!("00-{}-{}-0{}", parts[1], parts[2], flags & 1)),
            _ => None,
        };
        prop_assert_eq!(traceparent::usable(&text), expected);
    }

    /// The oracle walks the wall clock minute by minute through both changes of 2027.
    #[test]
    fn a_daily_cron_fires_when_the_clock_first_reaches_its_time(
        hour in 0..5_i8, minute in 0..60_i8, zone in "Europe/Berlin|America/New_York|Australia/Lord_Howe|America/Santiago", change in 0..2_usize,
    ) {
        let timetable = ondue::Cron::new("c", format!("{minute} {hour} * * *"), task("e", json!(0))).zone(&zone).timetable().unwrap();
        let zone = &timetable.zone;
        let start = zone.following("2027-01-01T00:00:00Z".parse().unwrap()).nth(change).unwrap().timestamp().as_millisecond() as u64 - 43_200_000;
        let wall = |ms: u64| zone.to_datetime(jiff::Timestamp::from_millisecond(ms as i64).unwrap());
        let mut wanted = wall(start).date().tomorrow().unwrap().at(hour, minute, 0, 0);
        let mut fired = start;
        for _ in 0..2 {
            let expected = (fired..).step_by(60_000).find(|ms| wall(*ms) >= wanted).unwrap();
            fired = timetable.after(fired).unwrap();
            prop_assert_eq!(fired, expected);
            wanted = wanted.tomorrow().unwrap();
        }
    }
}
