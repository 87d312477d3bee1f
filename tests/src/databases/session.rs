//! One connection to a database, on which every value is text.

use mysql_async::prelude::Queryable;
use tokio_postgres::SimpleQueryMessage;

use super::Kind;
use crate::{RUNTIME, block_on};

type Rows = Vec<Vec<String>>;

const NULL: &str = "NULL";

pub struct Session(Connection);

enum Connection {
    Postgres(tokio_postgres::Client),
    Mysql(mysql_async::Conn),
}

impl Session {
    pub fn connect(kind: Kind, url: &str) -> Result<Self, String> {
        let connection = match kind {
            Kind::Postgres => {
                let (client, driver) =
                    block_on(tokio_postgres::connect(url, tokio_postgres::NoTls)).map_err(postgres_error)?;
                RUNTIME.spawn(driver);
                Connection::Postgres(client)
            }
            Kind::Mysql => {
                let options = mysql_async::Opts::from_url(url).map_err(|error| error.to_string())?;
                let options = mysql_async::OptsBuilder::from_opts(options).prefer_socket(false);
                Connection::Mysql(block_on(mysql_async::Conn::new(options)).map_err(|error| error.to_string())?)
            }
        };
        Ok(Self(connection))
    }

    /// Runs one or more statements.
    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        self.rows(sql);
    }

    /// An error from the server has its SQLSTATE in the text.
    pub fn try_run(&mut self, sql: &str) -> Result<(), String> {
        self.try_rows(sql).map(drop)
    }

    /// NULL comes as `"NULL"`.
    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Rows {
        match self.try_rows(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {}", &sql[..sql.floor_char_boundary(1000)]),
        }
    }

    pub fn try_rows(&mut self, sql: &str) -> Result<Rows, String> {
        match &mut self.0 {
            Connection::Postgres(client) => block_on(postgres_rows(client, sql)).map_err(postgres_error),
            Connection::Mysql(connection) => block_on(mysql_rows(connection, sql)).map_err(|error| error.to_string()),
        }
    }

    /// The only value of the only row.
    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        let mut values = self.rows(sql).concat();
        assert_eq!(values.len(), 1, "{sql} gave {values:?}");
        values.remove(0)
    }
}

async fn postgres_rows(client: &tokio_postgres::Client, sql: &str) -> Result<Rows, tokio_postgres::Error> {
    let texts = |message| match message {
        SimpleQueryMessage::Row(row) => Some((0..row.len()).map(|at| row.get(at).unwrap_or(NULL).into()).collect()),
        _ => None,
    };
    Ok(client.simple_query(sql).await?.into_iter().filter_map(texts).collect())
}

async fn mysql_rows(connection: &mut mysql_async::Conn, sql: &str) -> mysql_async::Result<Rows> {
    let text = |value| match value {
        mysql_async::Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        _ => NULL.to_owned(),
    };
    let (mut results, mut rows) = (connection.query_iter(sql).await?, Vec::new());
    // Each statement has a result of its own, which may be an error.
    loop {
        rows.extend(results.map(|row| row.unwrap().into_iter().map(text).collect()).await?);
        if results.is_empty() {
            return results.drop_result().await.map(|()| rows);
        }
    }
}

fn postgres_error(error: tokio_postgres::Error) -> String {
    match error.as_db_error() {
        Some(refusal) => format!("{refusal} ({})", refusal.code().code()),
        None => format!("{:#}", anyhow::Error::new(error)),
    }
}
