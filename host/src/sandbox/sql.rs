//! A guest's SQL: its way to the attempt's transactions.

use super::bindings::ondue::executor::sql;
use super::guest::{Current, Guest};
use crate::database::{self, Dialect, Value};
use crate::task::attempt::Interruption;

/// The two types have the same cases.
macro_rules! convert_values {
    ($($case:ident)*) => {
        impl From<sql::Value> for Value {
            fn from(value: sql::Value) -> Self {
                match value {
                    sql::Value::Null => Self::Null,
                    $(sql::Value::$case(inner) => Self::$case(inner),)*
                }
            }
        }

        impl From<Value> for sql::Value {
            fn from(value: Value) -> Self {
                match value {
                    Value::Null => Self::Null,
                    $(Value::$case(inner) => Self::$case(inner),)*
                }
            }
        }
    };
}
convert_values!(Boolean Integer Float Decimal Text Bytes Json Uuid Date Time Datetime Instant);

impl sql::Host for Guest {
    fn databases(&mut self) -> Vec<sql::Database> {
        let databases = self.policy.databases.iter().map(|database| sql::Database {
            name: database.name.clone(),
            dialect: match database.address.dialect() {
                Dialect::Postgres => sql::Dialect::Postgres,
                Dialect::Mysql => sql::Dialect::Mysql,
            },
            read_only: database.read_only,
        });
        databases.collect()
    }

    async fn execute(
        &mut self,
        database: String,
        statement: String,
        parameters: Vec<sql::Value>,
    ) -> wasmtime::Result<Result<sql::Rows, sql::Error>> {
        let parameters: Vec<Value> = parameters.into_iter().map(Value::from).collect();
        let Current { transactions, limiter, .. } = &mut self.current;
        let stop = limiter.stop.clone();
        // The host holds the statement, a copy of it to send, and the rows until they are in the guest's own memory.
        let sent = statement.len() + parameters.iter().filter_map(Value::as_bytes).map(<[u8]>::len).sum::<usize>();
        let held = limiter.host_bytes + 2 * sent;
        let mut charge = |bytes| {
            limiter.host_bytes = held + bytes;
            _ = limiter.grow(0);
        };
        charge(0);
        let result = async {
            let transaction = transactions.named(&database)?;
            stop.excusing(transaction.wait_for_server()).await?;
            transaction.execute(&statement, &parameters, &mut charge).await
        };
        let result = result.await;

        let database::Error { sqlstate, message, number, constraint, .. } = match result {
            Ok(database::Rows { columns, rows, count, last_insert_id }) => {
                self.charge_host_memory();
                let rows = rows.into_iter().map(|row| row.into_iter().map(sql::Value::from).collect()).collect();
                return Ok(Ok(sql::Rows { columns, rows, count, last_insert_id }));
            }
            // The guest is not told, so that it cannot take the database's trouble for a failure of its task.
            Err(error) if !error.is_tasks_own() => {
                transactions.cut_short_by = Some(error);
                stop.request(Interruption::Database);
                wasmtime::bail!("stopped");
            }
            Err(error) => error,
        };
        self.charge_host_memory();
        Ok(Err(sql::Error { sqlstate, message, number, constraint }))
    }
}
