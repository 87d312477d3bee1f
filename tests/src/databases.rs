//! Database servers on loopback: PostgreSQL, and MariaDB or the MySQL that `TEST_MYSQL_SERVER` names.

mod pgbouncer;
mod server;
mod session;

use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

pub use pgbouncer::PgBouncer;
use server::Server;
pub use server::postgres_program;
pub use session::Session;

use crate::process::{Process, Signal, free_port};
use crate::tls::Authority;
use crate::world::Output;
use crate::{World, built, until};

/// This user may do everything, including making other users.
pub const USER: &str = "shop";
pub const PASSWORD: &str = "shop-password";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    Mysql,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Postgres, Self::Mysql];

    /// As in a URL's scheme, and in `ondue db schema`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Mysql => "mysql",
        }
    }
}

/// A server of its own, with an empty database `shop`.
pub struct Database {
    pub kind: Kind,
    pub port: u16,
    pub process: Process,
    command: Command,
    dir: TempDir,
}

impl Database {
    pub fn start(kind: Kind) -> Self {
        Self::start_with(kind, &[])
    }

    /// Every kind of server takes a setting as `--name=value`. The buffers are small and nothing is synced to disk,
    /// which loses no commit when only the server is killed.
    pub fn start_with(kind: Kind, arguments: &[&str]) -> Self {
        let server = Server::of(kind);
        Self::launch(kind, server.new_directory(), &[server.light_settings(), arguments].concat())
    }

    /// With the server's own defaults, for measuring.
    pub fn start_with_defaults(kind: Kind) -> Self {
        Self::launch(kind, Server::of(kind).new_directory(), &[])
    }

    /// Offers TLS with one of the authority's certificates, such as `server`, and still takes plain connections.
    pub fn start_with_tls(kind: Kind, authority: &Authority, certificate: &str) -> Self {
        let server = Server::of(kind);
        let dir = server.new_directory();
        let [certificate, key] = ["pem", "key"].map(|extension| {
            let copy = dir.path().join(format!("tls.{extension}"));
            std::fs::copy(authority.path(&format!("{certificate}.{extension}")), &copy).unwrap();
            server.give(&copy);
            copy.display().to_string()
        });
        let tls: &[&str] = match kind {
            Kind::Postgres => {
                &["--ssl=on", &format!("--ssl-cert-file={certificate}"), &format!("--ssl-key-file={key}")]
            }
            Kind::Mysql => &[&format!("--ssl-cert={certificate}"), &format!("--ssl-key={key}")],
        };
        Self::launch(kind, dir, &[server.light_settings(), tls].concat())
    }

    fn launch(kind: Kind, dir: TempDir, arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = Server::of(kind).command(dir.path(), port);
        server::log_to(command.args(arguments), dir.path());
        let mut database = Self { kind, port, process: Process::spawn(&mut command), command, dir };
        database.wait_until_up();
        database
    }

    fn wait_until_up(&mut self) {
        until("the database to start", || {
            assert!(self.process.is_alive(), "{}", self.log());
            self.try_session().is_ok()
        });
    }

    /// A crash: the next start recovers from the write-ahead log.
    pub fn kill(&mut self) {
        if self.kind == Kind::Postgres && self.process.is_alive() {
            // Each connection has a process, which would outlive the server's first. That one is kept from reacting
            // while they are killed, and then only reaps them and frees the shared memory.
            self.process.signal(Signal::STOP);
            self.process.kill_children();
            self.process.signal(Signal::QUIT);
            self.process.signal(Signal::CONT);
            self.process.wait();
        }
        self.process.kill();
    }

    /// Kills it if it runs, and starts it on the same port and files.
    pub fn restart(&mut self) {
        self.kill();
        self.process = Process::spawn(&mut self.command);
        self.wait_until_up();
    }

    pub fn log(&self) -> String {
        server::log_in(self.dir.path())
    }

    /// The CPU time of all of the server's processes.
    pub fn cpu(&self) -> Duration {
        self.process.cpu() + self.process.children_cpu()
    }

    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// The URL through a proxy.
    pub fn url_at(&self, port: u16) -> String {
        url(self.kind, USER, PASSWORD, port)
    }

    pub fn url_as(&self, user: &str, password: &str) -> String {
        url(self.kind, user, password, self.port)
    }

    /// Runs what `ondue db schema` prints.
    pub fn create_tables(&self) {
        let mut command = Command::new(built("target/release/ondue"));
        self.run(&Output::of(command.args(["db", "schema", self.kind.name()]), b"").exits(0).stdout);
    }

    /// The `[databases.shop]` table, to put last in a manifest. More of its keys may be appended.
    pub fn grant(&self, world: &World) -> String {
        grant_url(world, &self.url())
    }

    #[track_caller]
    pub fn session(&self) -> Session {
        self.try_session().unwrap()
    }

    pub fn try_session(&self) -> Result<Session, String> {
        Session::connect(self.kind, &self.url())
    }

    /// Runs one or more statements on a new connection.
    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.session().run(sql);
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Vec<String>> {
        self.session().rows(sql)
    }

    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.session().value(sql)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.kill();
    }
}

/// As [`Database::grant`], for any URL, such as that of a proxy.
pub fn grant_url(world: &World, url: &str) -> String {
    let file = format!("database-{}.url", &crate::sha256(url.as_bytes())[..8]);
    world.write(&file, url);
    format!("\n[databases.shop]\nurl = {{ file = {:?} }}\n", world.path(&file))
}

fn url(kind: Kind, user: &str, password: &str, port: u16) -> String {
    format!("{}://{user}:{password}@127.0.0.1:{port}/shop", kind.name())
}
