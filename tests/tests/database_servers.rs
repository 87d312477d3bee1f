//! What the other tests take for granted about the database servers that they start.

use ondue_tests::assert_has;
use ondue_tests::databases::{Database, Kind, PgBouncer, Session};
use ondue_tests::tls::Authority;

#[test]
fn a_crash_keeps_what_was_committed_and_nothing_else() {
    for kind in Kind::ALL {
        let mut db = Database::start(kind);
        db.run("CREATE TABLE orders (id INT, note TEXT); INSERT INTO orders VALUES (1, NULL), (2, '😀')");
        let mut open = db.session();
        open.run("BEGIN; INSERT INTO orders VALUES (3, 'uncommitted')");
        db.kill();
        assert!(open.try_run("COMMIT").is_err());
        assert!(db.try_session().is_err());
        db.restart();
        if kind == Kind::Postgres {
            assert_has!(db.log(), "automatic recovery in progress");
        }
        assert_eq!(db.rows("SELECT * FROM orders ORDER BY id"), [["1", "NULL"], ["2", "😀"]]);
    }
}

#[test]
fn a_wrong_password_and_a_bad_second_statement_are_errors() {
    for (kind, refused, no_table) in [(Kind::Postgres, "28P01", "42P01"), (Kind::Mysql, "28000", "42S02")] {
        let db = Database::start(kind);
        assert_has!(Session::connect(kind, &db.url_as("shop", "wrong")).err().unwrap(), refused);
        assert_has!(db.session().try_run("SELECT 1; SELECT * FROM nowhere").unwrap_err(), no_table);
        assert_has!(db.session().try_run("CREATE TABLE t (n INT); DELETE FROM nowhere").unwrap_err(), no_table);
    }
}

#[test]
fn tls_is_offered_only_when_asked_for() {
    let authority = Authority::default();
    for (kind, protocol) in [(Kind::Postgres, "postgres"), (Kind::Mysql, "mysql")] {
        let verifies = |db: Database| {
            let mut openssl = std::process::Command::new("openssl");
            openssl.args(["s_client", "-starttls", protocol, "-verify_return_error", "-CAfile"]);
            openssl.arg(authority.path("ca.pem")).arg(format!("127.0.0.1:{}", db.port));
            openssl.output().unwrap().status.success()
        };
        assert!(verifies(Database::start_with_tls(kind, &authority, "server")), "{kind:?}");
        assert!(!verifies(Database::start(kind)), "{kind:?}");
    }
}

#[test]
fn pgbouncer_lends_a_server_connection_for_one_transaction() {
    let db = Database::start(Kind::Postgres);
    let bouncer = PgBouncer::with(&db, "default_pool_size = 1");
    let mut sessions = [(); 2].map(|()| Session::connect(db.kind, &bouncer.url()).unwrap());
    let [first, second] = sessions.each_mut().map(|session| session.value("SELECT pg_backend_pid()"));
    assert_eq!(first, second);
}
