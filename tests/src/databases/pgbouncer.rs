//! PgBouncer in transaction mode, in front of a PostgreSQL.

use tempfile::TempDir;

use super::server::{self, Server};
use super::{Database, Kind, PASSWORD, Session, USER};
use crate::process::{Process, free_port};
use crate::until;

pub struct PgBouncer {
    pub port: u16,
    pub process: Process,
    dir: TempDir,
}

impl PgBouncer {
    pub fn to(database: &Database) -> Self {
        Self::with(database, "")
    }

    /// With more lines for its `[pgbouncer]` section, such as `default_pool_size = 1`.
    pub fn with(database: &Database, settings: &str) -> Self {
        assert_eq!(database.kind, Kind::Postgres);
        let (port, dir) = (free_port(), Server::Postgres.empty_directory());
        let config = format!(
            "[databases]\nshop = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             pool_mode = transaction\nauth_type = scram-sha-256\nauth_file = users.txt\n{settings}\n",
            database.port
        );
        for (file, text) in [("pgbouncer.ini", config), ("users.txt", format!("{USER:?} {PASSWORD:?}\n"))] {
            std::fs::write(dir.path().join(file), text).unwrap();
            Server::Postgres.give(&dir.path().join(file));
        }
        let mut command = Server::Postgres.as_its_user(&server::system_program("pgbouncer"), dir.path());
        server::log_to(command.arg("pgbouncer.ini"), dir.path());
        let mut bouncer = Self { port, process: Process::spawn(&mut command), dir };
        until("PgBouncer to start", || {
            assert!(bouncer.process.is_alive(), "{}", bouncer.log());
            Session::connect(Kind::Postgres, &bouncer.url()).is_ok()
        });
        bouncer
    }

    pub fn url(&self) -> String {
        super::url(Kind::Postgres, USER, PASSWORD, self.port)
    }

    pub fn log(&self) -> String {
        server::log_in(self.dir.path())
    }
}
