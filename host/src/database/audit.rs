//! What `doctor` asks a server: whether a role can get at the outbox, and whether every table can roll back.

use super::connection::PATIENCE;
use super::error::within;
use super::outbox::MYSQL_PLAIN_SESSION;
use super::{Connection, Dialect, Error, Kind, Value};

/// A guest may `SET ROLE`, so each role that its own is a member of counts. Any schema's outbox does.
const POSTGRES_OUTBOX_WRITES: &str = "\
    SELECT DISTINCT c.oid::regclass::text, privilege \
    FROM pg_class c, pg_roles r, unnest(ARRAY['INSERT', 'UPDATE', 'DELETE', 'TRUNCATE']) AS privilege \
    WHERE c.relname IN ('ondue_outbox', 'ondue_outbox_default') AND c.relkind IN ('r', 'p') \
    AND pg_has_role(session_user, r.oid, 'MEMBER') \
    AND (r.oid = c.relowner OR has_schema_privilege(r.oid, c.relnamespace, 'USAGE') \
    AND CASE WHEN privilege IN ('INSERT', 'UPDATE') THEN has_any_column_privilege(r.oid, c.oid, privilege) \
    ELSE has_table_privilege(r.oid, c.oid, privilege) END) ORDER BY 1, 2";

/// A user sees only the tables on which it has some privilege.
const MYSQL_OUTBOXES: &str = "\
    SELECT table_schema, table_name FROM information_schema.tables \
    WHERE table_name IN ('ondue_outbox', 'ondue_outbox_default') ORDER BY 1, 2";

const MYSQL_WITHOUT_TRANSACTIONS: &str = "\
    SELECT t.table_name, t.engine FROM information_schema.tables t JOIN information_schema.engines e \
    ON e.engine = t.engine \
    WHERE t.table_schema = DATABASE() AND t.table_type <> 'SEQUENCE' AND e.transactions <> 'YES' ORDER BY 1";

/// The server's numbers for a privilege that is missing, on a database, a table or a column.
const MYSQL_DENIALS: [u32; 3] = [1044, 1142, 1143];

async fn texts(connection: &mut Connection, statement: &str, parameters: &[Value]) -> Result<Vec<Vec<String>>, Error> {
    let rows = within(PATIENCE, connection.execute(statement, parameters)).await?.rows;
    Ok(rows.iter().map(|row| row.iter().map(Value::to_text).collect()).collect())
}

async fn pairs(connection: &mut Connection, statement: &str) -> Result<Vec<(String, String)>, Error> {
    Ok(texts(connection, statement, &[]).await?.iter().map(|row| (row[0].clone(), row[1].clone())).collect())
}

/// Whether `SHOW GRANTS` has DROP for the table. It allows TRUNCATE, which cannot be tried on no rows.
async fn may_drop(connection: &mut Connection, schema: &str, name: &str) -> Result<bool, Error> {
    for grant in texts(connection, "SHOW GRANTS", &[]).await?.concat() {
        let Some((privileges, rest)) = grant.strip_prefix("GRANT ").and_then(|it| it.split_once(" ON ")) else {
            continue;
        };
        let scope = rest.split(" TO ").next().unwrap_or_default().replace('`', "");
        let covers = match scope.strip_suffix(".*") {
            Some("*") => true,
            Some(pattern) => {
                let names = [schema, pattern].map(|text| Value::Text(text.into()));
                !texts(connection, "SELECT 1 FROM DUAL WHERE ? LIKE ?", &names).await?.is_empty()
            }
            None => scope == format!("{schema}.{name}"),
        };
        if covers && privileges.split(", ").any(|privilege| matches!(privilege, "DROP" | "ALL PRIVILEGES")) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Each of the outbox's tables that the connection's role could change, with the privilege. It changes nothing.
pub async fn outbox_writes(connection: &mut Connection) -> Result<Vec<(String, String)>, Error> {
    if connection.dialect() == Dialect::Postgres {
        return pairs(connection, POSTGRES_OUTBOX_WRITES).await;
    }
    // MySQL's catalogue leaves out what comes through a role, so each is tried on no rows, column by column.
    texts(connection, MYSQL_PLAIN_SESSION, &[]).await?;
    let mut allowed = Vec::new();
    for (schema, name) in pairs(connection, MYSQL_OUTBOXES).await? {
        let table = format!("`{}`.{name}", schema.replace('`', "``"));
        let columns: &[&str] =
            if name == "ondue_outbox" { &["id", "row_key", "row_time", "queue", "request"] } else { &["id", "queue"] };
        let insert = |column| ("INSERT", format!("INSERT INTO {table} ({column}) SELECT '' FROM DUAL WHERE false"));
        let update = |column| ("UPDATE", format!("UPDATE {table} SET {column} = '' WHERE false"));
        let delete = ("DELETE", format!("DELETE FROM {table} WHERE false"));
        for (privilege, trial) in
            [delete].into_iter().chain(columns.iter().map(insert)).chain(columns.iter().map(update))
        {
            match within(PATIENCE, connection.execute(&trial, &[])).await {
                Ok(_) => allowed.push((format!("{schema}.{name}"), privilege.to_owned())),
                Err(error) if error.number.is_some_and(|number| MYSQL_DENIALS.contains(&number)) => {}
                // A replica takes no writes from anyone.
                Err(error) if error.kind == Kind::Unavailable && error.message.contains("read-only") => {
                    return Ok(allowed);
                }
                Err(error) => return Err(error),
            }
        }
        if may_drop(connection, &schema, &name).await? {
            allowed.push((format!("{schema}.{name}"), "DROP".into()));
        }
    }
    allowed.dedup();
    Ok(allowed)
}

/// The tables in sight whose engine cannot roll back, with that engine.
pub async fn tables_without_transactions(connection: &mut Connection) -> Result<Vec<(String, String)>, Error> {
    match connection.dialect() {
        Dialect::Postgres => Ok(Vec::new()),
        Dialect::Mysql => pairs(connection, MYSQL_WITHOUT_TRANSACTIONS).await,
    }
}
