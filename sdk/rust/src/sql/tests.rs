//! Queries, binding and reading, through the fake.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::*;
use crate::Task;
use crate::testing::{self, Daemon};

/// Runs `work` in an attempt that returns `Ok` whatever `work` gives.
fn within<T>(daemon: &mut Daemon, work: impl FnOnce() -> T) -> T {
    let mut given = None;
    _ = daemon.run(|_: Task<()>| Ok(given.replace(work()).is_none()), "null");
    given.unwrap()
}

fn row<T: DeserializeOwned>(columns: &[&str], values: &[&dyn Bind]) -> Result<T, Error> {
    within(&mut Daemon::default().sql_rows(columns, &[values]), || query("SELECT").fetch_one())
}

fn one<T: DeserializeOwned>(value: impl Bind) -> Result<T, Error> {
    row(&["c"], &[&value])
}

#[track_caller]
fn assert_unreadable<T: std::fmt::Debug>(result: Result<T, Error>, reason: &str) {
    let error = result.unwrap_err();
    assert!(error.sqlstate == "22000" && error.message.contains(reason), "{error}");
}

fn decimal(text: &str) -> Value {
    Value::Decimal(text.into())
}

fn committed(daemon: &Daemon) -> Vec<&str> {
    daemon.committed.iter().map(|statement| statement.text.as_str()).collect()
}

#[derive(Debug, PartialEq, Deserialize)]
struct Address {
    city: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Unpaid,
    Shipped { parcel: u64 },
}

#[test]
fn a_struct_takes_columns_by_name_as_either_dialect_sends_them() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Id(u64);
    #[derive(Debug, PartialEq, Deserialize)]
    struct Order {
        id: Id,
        gift: bool,
        total: String,
        status: Status,
        address: Address,
        note: Option<String>,
    }
    let columns = ["note", "unread", "address", "status", "total", "gift", "id"];
    let (null, total, address) = (Value::Null, decimal("12.50"), json!({ "city": "Oslo" }));
    let expected = Ok(Order {
        id: Id(u64::MAX),
        gift: true,
        total: "12.50".into(),
        status: Status::Unpaid,
        address: Address { city: Some("Oslo".into()) },
        note: None,
    });
    assert_eq!(row(&columns, &[&null, b"\xff", &address, &"unpaid", &total, &true, &u64::MAX]), expected);
    assert_eq!(row(&columns, &[&null, b"\xff", &address.to_string(), &"unpaid", &total, &1, &u64::MAX]), expected);
}

#[test]
fn a_row_is_also_a_tuple_a_map_or_its_only_value() {
    assert_eq!(row(&["a", "a"], &[&1, &"x"]), Ok((1, "x".to_owned())));
    assert_eq!(row(&["a", "b"], &[&1, &decimal("0.10")]), Ok(json!({ "a": 1, "b": "0.10" })));
    assert_eq!(one(1), Ok(BTreeMap::from([("c".to_owned(), 1)])));
    assert_eq!(one(7), Ok((7,)));
    assert_eq!(one(7), Ok(Some(7)));
    assert_eq!(one(Value::Null), Ok(None::<i64>));
    assert_eq!(one([0_u8, 255]), Ok(vec![0_u8, 255]));
    assert_eq!(one([1_u8]), Ok(true));
}

#[test]
fn a_row_of_the_wrong_shape_is_an_error_that_names_the_column() {
    assert_unreadable(row::<(i64,)>(&["a", "b"], &[&1, &2]), r#"["a", "b"], and the type takes 1"#);
    assert_unreadable(row::<i64>(&["a", "b"], &[&1, &2]), "the type takes 1");
    assert_unreadable(row::<Address>(&["town", "zip"], &[&"Oslo", &1]), "is a field of Address");
    assert_unreadable(row::<Address>(&["city"], &[&1]), r#"column "city": invalid type: integer `1`"#);
    assert_unreadable(row::<Address>(&["city", "city"], &[&"a", &"b"]), "duplicate field `city`");
    assert_unreadable(row::<BTreeMap<String, i64>>(&["a", "a"], &[&1, &2]), r#"two columns are named "a""#);
    assert_unreadable(one::<String>(Value::Null), r#"column "c": it is NULL"#);
    assert_unreadable(one::<Vec<i64>>("{1,2}"), "to_json");
}

#[test]
fn a_number_is_read_exactly_or_not_at_all() {
    assert_eq!(one(decimal("-12.00")), Ok(-12_i8));
    assert_eq!(one(u128::MAX), Ok(u128::MAX));
    assert_eq!(one(i128::MIN), Ok(i128::MIN));
    assert_eq!(one(1_i64 << 53), Ok(9_007_199_254_740_992.0));
    assert_unreadable(one::<i64>(decimal("12.50")), "the decimal 12.50");
    assert_unreadable(one::<i64>(u64::MAX), "expected i64");
    assert_unreadable(one::<u8>(-1), "expected u8");
    assert_unreadable(one::<i64>(1.5), "expected i64");
    assert_unreadable(one::<f64>(decimal("0.1")), "could lose digits");
    assert_unreadable(one::<f64>((1_i64 << 53) + 1), "could lose digits");
    assert_unreadable(one::<f32>(0.123456789012), "would lose digits");
    assert_eq!((one(0.1_f64), one(0.1_f32)), (Ok(0.1_f32), Ok(0.1_f32)));
    assert_unreadable(one::<bool>(2), "expected a boolean");
}

#[test]
fn json_is_read_alike_from_a_json_column_and_from_text() {
    for column in [Value::Json, Value::Text] {
        let column = |json: &str| column(json.into());
        assert_eq!(one(column(r#"{"city": "Oslo"}"#)), Ok(Address { city: Some("Oslo".into()) }));
        assert_eq!(one(column("[1, 18446744073709551615]")), Ok(vec![1, u64::MAX]));
        assert_eq!(one(column(r#"{"shipped": {"parcel": 3}}"#)), Ok(Status::Shipped { parcel: 3 }));
        assert_eq!(one(column(r#"{"a": 1}"#)), Ok(Json(json!({ "a": 1 }))));
        assert_eq!(one(column(r#""a""#)), Ok(r#""a""#.to_owned()));
        assert_eq!(one::<Box<RawValue>>(column("[1.10]")).unwrap().get(), "[1.10]");
        assert_unreadable(one::<Address>(column("{} x")), "trailing characters");
    }
}

#[test]
fn a_system_time_is_an_instant_to_the_microsecond() {
    let time = UNIX_EPOCH + Duration::from_millis(1_803_891_600_250);
    let finer = time + Duration::from_nanos(999);
    assert_eq!(finer.to_value(), Ok(Value::Instant("2027-03-01T09:00:00.250000Z".into())));
    assert_eq!(one(Value::Instant("2027-03-01T09:00:00.25Z".into())), Ok(time));
    assert_unreadable(one::<SystemTime>(Value::Instant("1969-12-31T23:59:59Z".into())), "from 1970");
    assert_unreadable(row::<(SystemTime,)>(&["c"], &[&Value::Datetime("2027-03-01T09:00:00".into())]), "SystemTime");
}

#[test]
fn parameters_are_sent_in_order_with_their_types() {
    let mut daemon = Daemon::default().sql_count(2);
    let update = query("UPDATE").bind(7_u8).bind(u64::MAX).bind(Some("a")).bind(None::<bool>).bind(Json([1])).bind(0.5);
    assert_eq!(within(&mut daemon, || update.execute()).unwrap().count, 2);
    let (text, json) = (Value::Text("a".into()), Value::Json("[1]".into()));
    assert_eq!(
        daemon.statements[0].parameters,
        [Value::Integer(7), decimal("18446744073709551615"), text, Value::Null, json, Value::Float(0.5)]
    );
}

#[test]
fn a_value_that_cannot_be_bound_sends_nothing() {
    let mut daemon = Daemon::default();
    let (early, keyed_by_pairs) = (UNIX_EPOCH - Duration::from_secs(1), BTreeMap::from([((1, 2), 3)]));
    assert_unreadable(within(&mut daemon, || query("UPDATE").bind(early).execute()), "from 1970");
    assert_unreadable(within(&mut daemon, || query("UPDATE").bind(Json(keyed_by_pairs)).execute()), "as JSON");
    assert_eq!(daemon.statements, []);
}

#[test]
fn each_fetch_holds_to_its_number_of_rows() {
    let mut daemon = Daemon::default().sql_handler(|statement| {
        let all: [&[&dyn Bind]; 2] = [&[&1], &[&2]];
        Ok(testing::rows(&["n"], &all[..statement.text.parse().unwrap()]))
    });
    within(&mut daemon, || {
        assert_eq!(query("2").fetch_all(), Ok(vec![1, 2]));
        assert_eq!(query("0").fetch_optional(), Ok(None::<i64>));
        assert_eq!(query("1").fetch_optional(), Ok(Some(1)));
        assert_eq!(query("2").fetch_optional::<i64>().unwrap_err().sqlstate, "21000");
        assert_eq!(query("0").fetch_one::<i64>().unwrap_err().sqlstate, "02000");
    });
}

#[test]
fn a_database_needs_naming_only_among_several() {
    let error = within(&mut Daemon::default().databases(&[]), || query("SELECT").execute()).unwrap_err();
    assert!(error.sqlstate == "3D000" && error.message.contains("[databases.NAME]"), "{error}");

    let mut daemon = Daemon::default().databases(&[("shop", Dialect::Mysql), ("log", Dialect::Postgres)]).sql_count(1);
    within(&mut daemon, || {
        assert!(query("SELECT").execute().unwrap_err().message.contains("(shop, log)"));
        assert_eq!(query("SELECT").on("other").execute().unwrap_err().sqlstate, "3D000");
        savepoint_on("log", || query("SELECT").on("log").execute()).unwrap();
    });
    assert_eq!(daemon.committed[0].database, "log");
}

#[test]
fn statements_commit_only_if_the_attempt_is_done() {
    let both = |_: Task<()>| Ok(query("first").execute()?.count + query("second").execute()?.count);
    let mut daemon = Daemon::default().sql_count(1).sql_error("23514", "too few").sql_count(1).sql_count(2);
    assert_eq!(daemon.run(both, "null"), Err(crate::Error::retry("too few (SQLSTATE 23514)")));
    assert_eq!((daemon.statements.len(), daemon.committed.len()), (2, 0));
    assert_eq!(daemon.run(both, "null"), Ok(3));
    assert_eq!(committed(&daemon), ["first", "second"]);
    assert_eq!(within(&mut daemon, || query("COMMIT;").execute()).unwrap_err().sqlstate, "25000");
}

#[test]
fn an_error_that_is_ignored_aborts_the_transaction_only_on_postgres() {
    let careless = |_: Task<()>| {
        crate::state::set("seen", "yes")?;
        _ = query("first").execute();
        Ok(query("second").execute().map_err(|error| error.sqlstate).map(|rows| rows.count))
    };
    let on = |dialect| Daemon::default().databases(&[("shop", dialect)]).sql_error("23505", "twice").sql_count(1);

    let mut mysql = on(Dialect::Mysql);
    assert_eq!(mysql.run(careless, "null"), Ok(Ok(1)));
    assert_eq!(committed(&mysql), ["second"]);

    let mut postgres = on(Dialect::Postgres);
    let ending = postgres.run(careless, "null");
    assert!(matches!(&ending, Err(crate::Error::Retry { reason, .. }) if reason.contains("twice")), "{ending:?}");
    assert!(postgres.committed.is_empty() && postgres.state.is_empty());
}

#[test]
fn a_savepoint_undoes_only_its_own_statements() {
    let mut daemon = Daemon::default().sql_handler(|statement| match statement.text.as_str() {
        "duplicate" => Err(Error::new("23505", "twice")),
        _ => Ok(testing::count(1)),
    });
    let nested = |_: Task<()>| {
        savepoint(|| {
            query("kept").execute()?;
            let inner = savepoint(|| query("undone").execute().and_then(|_| query("duplicate").execute()));
            assert!(inner.unwrap_err().is_unique_violation());
            Ok(query("also kept").execute()?.count)
        })
    };
    assert_eq!(daemon.run(nested, "null"), Ok(1));
    assert_eq!(committed(&daemon), ["kept", "also kept"]);
    assert_ne!(daemon.statements[0].text, daemon.statements[2].text, "MySQL would drop the outer savepoint");
}
