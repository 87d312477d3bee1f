//! Runs one statement on the manifest's database, exactly once, and returns its row count.
//!
//! Config: `statement`, in which `:name` stands for that field of the `param`.
//! Param: an object with those fields, such as `{"order": 7}`.

mod param;
mod statement;

use ondue_sdk::sql::{self, Query};
use ondue_sdk::{Error, Result, Task, config};
use serde_json::value::RawValue;
use statement::Statement;

#[ondue_sdk::executor(config = ["statement"], check = configured)]
fn run_statement(task: Task<Box<RawValue>>) -> Result<u64> {
    let Statement { text, names, listed } = configured()?;
    // No retry would change the `param`.
    let values = param::values(&task.param, &names, &listed).map_err(|why| Error::fail(format!("bad param: {why}")))?;
    Ok(values.into_iter().fold(sql::query(text), Query::bind).execute()?.count)
}

fn configured() -> Result<Statement> {
    let written = config::require("statement")?;
    let dialect = match &sql::databases()[..] {
        [only] => only.dialect,
        [] => return Err(Error::retry("the statement has no database: add [databases.NAME] with a url")),
        several => return Err(Error::retry(format!("the statement needs one database, not {}", several.len()))),
    };
    Statement::parse(&written, dialect).map_err(|why| Error::retry(format!("config statement {why}")))
}

#[cfg(test)]
mod tests {
    use ondue_sdk::sql::{Dialect, Value};
    use ondue_sdk::testing::Daemon;

    use super::*;

    #[test]
    fn fields_are_bound_and_the_count_is_the_result() {
        let daemon = Daemon::default().databases(&[("shop", Dialect::Mysql)]).sql_count(3);
        let mut daemon = daemon.config("statement", "UPDATE t SET a = :a WHERE b = :b AND a <> :a");
        assert_eq!(daemon.run(run_statement, r#"{"b": "'; --", "unused": [], "a": 1893456789012345679}"#), Ok(3));
        let (a, b) = (Value::Integer(1893456789012345679), Value::Text("'; --".into()));
        assert_eq!(daemon.committed[0].text, "UPDATE t SET a = ? WHERE b = ? AND a <> ?");
        assert_eq!(daemon.committed[0].parameters, [a.clone(), b, a]);
    }

    #[test]
    fn a_missing_field_is_final_and_runs_nothing() {
        let mut daemon = Daemon::default().config("statement", "DELETE FROM t WHERE id = :order");
        let reason = r#"bad param: it has no field "order", which the statement needs for :order"#;
        assert_eq!(daemon.run(run_statement, r#"{"Order": 7}"#), Err(Error::fail(reason)));
        assert!(matches!(daemon.run(run_statement, "[7]"), Err(Error::Fail(_))));
        assert_eq!(daemon.statements, []);
    }

    #[test]
    fn a_list_is_not_taken_for_one_value_of_an_in() {
        let mut daemon = Daemon::default().config("statement", "DELETE FROM t WHERE id NOT in (0, :kept)").sql_count(1);
        let refusal = daemon.run(run_statement, r#"{"kept": [7, 8]}"#);
        assert!(matches!(refusal, Err(Error::Fail(reason)) if reason.contains("not spread")));
        assert_eq!((daemon.statements.len(), daemon.run(run_statement, r#"{"kept": 7}"#)), (0, Ok(1)));
        let mut daemon = daemon.config("statement", "DELETE FROM t WHERE id IN (SELECT f(:ids))").sql_count(2);
        assert_eq!(daemon.run(run_statement, r#"{"ids": [7, 8]}"#), Ok(2));
    }

    #[test]
    fn a_statement_without_parameters_takes_any_param() {
        let mut daemon = Daemon::default().config("statement", "DELETE FROM carts").sql_count(0);
        assert_eq!(daemon.run(run_statement, "null"), Ok(0));
    }
}
