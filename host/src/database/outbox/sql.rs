//! The outbox's tables and statements, in each dialect. A name in braces is replaced by a number.

use crate::database::Dialect;

const POSTGRES_SCHEMA: &str = "\
-- A producer sets only `request`, and perhaps `queue`. ondue deletes the row once Redis has it.
CREATE TABLE IF NOT EXISTS ondue_outbox (
  id       bigint GENERATED ALWAYS AS IDENTITY,
  row_key  uuid NOT NULL DEFAULT gen_random_uuid(),
  row_time timestamptz NOT NULL DEFAULT clock_timestamp() CHECK (row_time BETWEEN '2000-01-01Z' AND '9999-01-01Z'),
  queue    text COLLATE \"C\" NOT NULL DEFAULT '',
  request  text NOT NULL,
  PRIMARY KEY (queue, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- The queue of the rows that name none. The first daemon to start writes its own here.
CREATE TABLE IF NOT EXISTS ondue_outbox_default (
  id    integer PRIMARY KEY DEFAULT 1 CHECK (id = 1),
  queue text NOT NULL
);
";

const MYSQL_SCHEMA: &str = "\
-- A producer sets only `request`, and perhaps `queue`. ondue deletes the row once Redis has it.
CREATE TABLE IF NOT EXISTS ondue_outbox (
  id       BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
  row_key  BINARY(16) NOT NULL DEFAULT (UNHEX(REPLACE(UUID(), '-', ''))),
  row_time DATETIME(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
  queue    VARCHAR(512) NOT NULL DEFAULT '',
  request  LONGTEXT NOT NULL,
  CONSTRAINT ondue_outbox_row_time_check CHECK (COALESCE(TIMESTAMPDIFF(SECOND, '2000-01-01', row_time), -1) >= 0),
  KEY ondue_outbox_queue (queue, id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The queue of the rows that name none. The first daemon to start writes its own here.
CREATE TABLE IF NOT EXISTS ondue_outbox_default (
  id    INT NOT NULL DEFAULT 1 PRIMARY KEY CHECK (id = 1),
  queue VARCHAR(512) NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
";

/// The statements that create the tables.
pub fn schema(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Postgres => POSTGRES_SCHEMA,
        Dialect::Mysql => MYSQL_SCHEMA,
    }
}

pub(super) struct Statements {
    /// They override the server's defaults, for a connection that has a session to itself.
    pub session: &'static [&'static str],
    /// The transactions that may have drawn an id.
    pub writers: Option<&'static str>,
    pub set_default: &'static str,
    /// Takes the queue's two names.
    pub any_row: &'static str,
    /// Takes the same.
    pub any_row_below: Option<&'static str>,
    /// Takes the queue. Gives its first id, that of the rows without one, the default queue, the time, the incarnation,
    /// and whether the server's defaults are unfit even for a poll.
    pub poll: &'static str,
    /// Takes the queue's two names and the floor. Gives id, key, time, length, and the request if that is small.
    pub read: &'static str,
    /// These two take what `Reader::naming` gives.
    pub read_large: &'static str,
    pub delete: &'static str,
    /// Gives queue, rows, the oldest one's age, the first id.
    pub count: &'static str,
}

pub(super) fn statements(dialect: Dialect) -> &'static Statements {
    match dialect {
        Dialect::Postgres => &POSTGRES,
        Dialect::Mysql => &MYSQL,
    }
}

/// The request as UTF-8. A database in SQL_ASCII may hold any bytes, and converting those would fail the whole page.
macro_rules! postgres_request {
    () => {
        "convert_to(request::text, CASE current_setting('server_encoding') WHEN 'SQL_ASCII' \
         THEN 'SQL_ASCII' ELSE 'UTF8' END)"
    };
}

/// One range of the index, and a binary search for each row's key and time. A join would leave the planner a choice.
macro_rules! postgres_named_rows {
    () => {
        " WHERE queue IN ($1, $2) AND id BETWEEN ($3::bigint[])[1] AND ($3::bigint[])[cardinality($3::bigint[])] \
         AND uuid_send(row_key) || timestamptz_send(row_time) \
         = substring($4::bytea FROM 24 * width_bucket(id, $3::bigint[]) - 23 FOR 24) \
         AND id = ($3::bigint[])[width_bucket(id, $3::bigint[])]"
    };
}

/// With `row_security` off, a policy that could hide rows is an error. The planner is kept to the index because the table
/// is empty one moment and large the next, so its statistics always mislead.
macro_rules! postgres_settings {
    ($is_local:literal) => {
        concat!(
            "SELECT set_config(name, 'off', ",
            $is_local,
            ") FROM unnest(ARRAY['row_security', 'enable_seqscan', 'enable_bitmapscan', 'enable_sort', 'jit']) AS name"
        )
    };
}

/// What `POSTGRES.session` does, for one transaction behind a pooler.
pub(super) const POOLED: [&str; 2] = ["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", postgres_settings!(true)];

/// They fail if the relay could not do its work.
pub(super) const TRIALS: [&str; 3] = [
    "SELECT id, row_key, row_time, queue, request FROM ondue_outbox WHERE false",
    "DELETE FROM ondue_outbox WHERE false",
    "INSERT INTO ondue_outbox_default SELECT * FROM ondue_outbox_default WHERE false",
];

const POSTGRES: Statements = Statements {
    session: &[
        // A serializable read takes predicate locks, which make serializable producers fail.
        "SET default_transaction_isolation = 'read committed'",
        "SET bytea_output = hex",
        postgres_settings!(false),
    ],
    writers: Some(
        "SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks \
         WHERE relation = 'ondue_outbox'::regclass AND mode = 'RowExclusiveLock' \
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
    ),
    set_default: "INSERT INTO ondue_outbox_default (queue) VALUES ($1) ON CONFLICT DO NOTHING",
    any_row: "SELECT 1 FROM ondue_outbox WHERE queue IN ($1, $2) AND id >= {floor} ORDER BY queue, id LIMIT 1",
    any_row_below: Some(
        "SELECT 1 FROM ondue_outbox WHERE queue IN ($1, $2) AND id < {floor} ORDER BY queue, id LIMIT 1",
    ),
    poll: "SELECT (SELECT id FROM ondue_outbox WHERE queue = $1 AND id >= {floor} ORDER BY id LIMIT 1), \
           (SELECT id FROM ondue_outbox WHERE queue = '' AND id >= {floor} AND chosen = $1 ORDER BY id LIMIT 1), \
           chosen, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint, \
           concat(extract(epoch FROM pg_postmaster_start_time()), ' ', pg_relation_filenode('ondue_outbox')), \
           current_setting('default_transaction_isolation') <> 'read committed' \
           OR row_security_active('ondue_outbox') OR row_security_active('ondue_outbox_default') \
           FROM (SELECT (SELECT queue FROM ondue_outbox_default) AS chosen OFFSET 0) AS settings",
    read: concat!(
        "SELECT id, uuid_send(row_key), timestamptz_send(row_time), octet_length(request::text), \
         CASE WHEN octet_length(request::text) <= {inline} THEN ",
        postgres_request!(),
        " END FROM ((SELECT * FROM ondue_outbox WHERE queue = $1 AND id >= $3 ORDER BY id LIMIT {most}) \
         UNION ALL (SELECT * FROM ondue_outbox WHERE queue = $2 AND id >= $3 ORDER BY id LIMIT {most}) \
         ORDER BY id LIMIT {most}) AS page"
    ),
    read_large: concat!(
        "SELECT id, octet_length(",
        postgres_request!(),
        "), substring(",
        postgres_request!(),
        " FOR {most}) FROM ondue_outbox",
        postgres_named_rows!()
    ),
    delete: concat!("DELETE FROM ondue_outbox", postgres_named_rows!()),
    count: "SELECT coalesce(nullif(queue, ''), (SELECT queue FROM ondue_outbox_default), ''), count(*), \
            ((extract(epoch FROM clock_timestamp()) - extract(epoch FROM min(row_time))) * 1000000)::bigint, min(id) \
            FROM ondue_outbox GROUP BY queue LIMIT 1000",
};

/// Each row is found by its primary key. A scan, which MySQL prefers for a small table, would wait for the lock of
/// every row that a producer has not yet committed.
macro_rules! mysql_named_rows {
    () => {
        " FROM JSON_TABLE(?, '$[*]' COLUMNS (id BIGINT PATH '$[0]', row_key CHAR(32) PATH '$[1]')) AS named \
         STRAIGHT_JOIN ondue_outbox FORCE INDEX (PRIMARY) \
         ON ondue_outbox.id = named.id AND ondue_outbox.row_key = UNHEX(named.row_key) \
         AND row_time <= TIMESTAMP '1970-01-01 00:00:00' + INTERVAL ? MICROSECOND"
    };
}

/// Undoes the global settings that would refuse a statement, cut its result short or change its meaning. The mode is not
/// empty, since under `EMPTY_STRING_IS_NULL` that would be an error.
pub const MYSQL_PLAIN_SESSION: &str = "SET SESSION sql_mode = 'NO_ENGINE_SUBSTITUTION', sql_safe_updates = 0, \
                                       sql_big_selects = 1, sql_select_limit = 18446744073709551615";

const MYSQL: Statements = Statements {
    // At the default level, deleting a row that is gone locks the gap where producers insert theirs.
    session: &["SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED", MYSQL_PLAIN_SESSION],
    // Nothing tells the relay's role which transactions are open, so the floor stays at the bottom. While an old
    // snapshot keeps InnoDB from purging deleted rows, each poll walks over them.
    writers: None,
    any_row_below: None,
    set_default: "INSERT IGNORE INTO ondue_outbox_default (queue) VALUES (?)",
    any_row: "SELECT 1 FROM ondue_outbox FORCE INDEX (ondue_outbox_queue) WHERE queue IN (?, ?) LIMIT 1",
    poll: "SELECT (SELECT MIN(id) FROM ondue_outbox WHERE queue = ?), \
           (SELECT MIN(id) FROM ondue_outbox WHERE queue = ''), \
           (SELECT queue FROM ondue_outbox_default), TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)), \
           '', 0",
    read: "SELECT o.id, o.row_key, TIMESTAMPDIFF(MICROSECOND, '1970-01-01', o.row_time), LENGTH(o.request), \
           IF(LENGTH(o.request) <= {inline}, CAST(o.request AS BINARY), NULL) \
           FROM ((SELECT id FROM ondue_outbox FORCE INDEX (ondue_outbox_queue) WHERE queue = ? \
           ORDER BY id LIMIT {most}) \
           UNION ALL (SELECT id FROM ondue_outbox FORCE INDEX (ondue_outbox_queue) WHERE queue = ? \
           ORDER BY id LIMIT {most}) \
           ORDER BY id LIMIT {most}) AS page STRAIGHT_JOIN ondue_outbox AS o ON o.id = page.id WHERE o.id >= ?",
    read_large: concat!(
        "SELECT ondue_outbox.id, LENGTH(request), LEFT(CAST(request AS BINARY), {most})",
        mysql_named_rows!()
    ),
    delete: concat!("DELETE ondue_outbox", mysql_named_rows!()),
    count: "SELECT COALESCE(NULLIF(counts.queue, ''), (SELECT queue FROM ondue_outbox_default), ''), total, \
            TIMESTAMPDIFF(MICROSECOND, row_time, UTC_TIMESTAMP(6)), first_id \
            FROM (SELECT queue, COUNT(*) AS total, MIN(id) AS first_id FROM ondue_outbox \
            GROUP BY queue LIMIT 1000) AS counts \
            STRAIGHT_JOIN ondue_outbox ON id = first_id",
};
