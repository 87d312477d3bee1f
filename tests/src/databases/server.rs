//! Each database server's programs, settings and files.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Kind, PASSWORD, USER};
use crate::world::Output;
use crate::{root, sha256};

/// PostgreSQL and PgBouncer refuse to run as root, so root runs them as this user and group.
const NOBODY: u32 = 65534;

#[derive(Debug, Clone, PartialEq)]
pub enum Server {
    Postgres,
    MariaDb,
    Mysql(PathBuf),
}

impl Server {
    pub fn of(kind: Kind) -> Self {
        match (kind, std::env::var_os("TEST_MYSQL_SERVER")) {
            (Kind::Postgres, _) => Self::Postgres,
            (Kind::Mysql, None) => Self::MariaDb,
            (Kind::Mysql, Some(program)) => Self::Mysql(root().join(program)),
        }
    }

    fn program(&self) -> PathBuf {
        match self {
            Self::Postgres => postgres_program("postgres"),
            Self::MariaDb => system_program("mariadbd"),
            Self::Mysql(program) => program.clone(),
        }
    }

    pub fn light_settings(&self) -> &'static [&'static str] {
        match self {
            Self::Postgres => &["--fsync=off", "--shared-buffers=16MB"],
            Self::MariaDb => &[
                "--debug-no-sync",
                "--innodb-flush-method=nosync",
                "--innodb-flush-log-at-trx-commit=2",
                "--innodb-use-native-aio=0",
                "--innodb-buffer-pool-size=32M",
                "--innodb-log-file-size=16M",
                "--key-buffer-size=1M",
                "--aria-pagecache-buffer-size=1M",
            ],
            Self::Mysql(_) => &[
                "--innodb-flush-method=nosync",
                "--innodb-flush-log-at-trx-commit=2",
                "--innodb-use-native-aio=0",
                "--innodb-buffer-pool-size=32M",
                "--innodb-redo-log-capacity=16M",
                "--skip-log-bin",
            ],
        }
    }

    /// Serves the files in `dir` on loopback.
    pub fn command(&self, dir: &Path, port: u16) -> Command {
        let mut command = self.on_files(&self.program(), dir);
        command.arg(format!("--port={port}"));
        if *self == Self::Postgres {
            command.args(["--listen-addresses=127.0.0.1", "--unix-socket-directories="]);
            return command;
        }
        let setup = format!(
            "CREATE DATABASE IF NOT EXISTS shop CHARACTER SET utf8mb4;\n\
             CREATE USER IF NOT EXISTS {USER} IDENTIFIED BY '{PASSWORD}';\n\
             GRANT ALL ON *.* TO {USER} WITH GRANT OPTION;\n"
        );
        std::fs::write(dir.join("setup.sql"), setup).unwrap();
        command.args(["--bind-address=127.0.0.1", "--skip-name-resolve", "--character-set-server=utf8mb4"]);
        command.args([path_option("socket", dir.join("socket")), path_option("init-file", dir.join("setup.sql"))]);
        command
    }

    /// One of the server's programs, set to work on the files in `dir` and to read no others.
    fn on_files(&self, program: &Path, dir: &Path) -> Command {
        let mut command = self.as_its_user(program, dir);
        if *self == Self::Postgres {
            command.arg("-D").arg(dir.join("data"));
            return command;
        }
        command.args(["--no-defaults".into(), path_option("datadir", dir.join("data")), path_option("tmpdir", dir)]);
        // Given a user, MariaDB's installer would hand one of the system's directories over to that user.
        command.args((is_root() && program == self.program()).then_some("--user=root"));
        if let Self::Mysql(_) = self {
            // The first would take one fixed port, and the second would offer TLS without being asked.
            command.args(["--loose-mysqlx=OFF", "--auto-generate-certs=OFF"]);
        }
        command
    }

    pub fn as_its_user(&self, program: &Path, dir: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(dir).env("TZ", "UTC").env("LC_ALL", "C");
        if self.runs_as_nobody() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn runs_as_nobody(&self) -> bool {
        *self == Self::Postgres && is_root()
    }

    /// Makes a file or directory private to the server's user.
    pub fn give(&self, path: &Path) {
        let mode = if path.is_dir() { 0o700 } else { 0o600 };
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
        if self.runs_as_nobody() {
            std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    pub fn empty_directory(&self) -> TempDir {
        let dir = TempDir::new().unwrap();
        self.give(dir.path());
        dir
    }

    /// A directory whose `data` is ready to be served.
    pub fn new_directory(&self) -> TempDir {
        let dir = self.empty_directory();
        copy_tree(&self.template(), &dir.path().join("data"), &|path| self.give(path));
        dir
    }

    /// Initializing takes seconds, so it is done once for each build of the server and each version of this file.
    fn template(&self) -> PathBuf {
        let (cache, program) = (root().join("target/test-databases"), self.program());
        let built_at = program.metadata().and_then(|file| file.modified());
        let built_at = built_at.unwrap_or_else(|error| panic!("{}: {error}", program.display()));
        let origin = format!("{program:?} {built_at:?} {USER} {PASSWORD} {}", include_str!("server.rs"));
        let template = cache.join(&sha256(origin.as_bytes())[..16]);
        std::fs::create_dir_all(&cache).unwrap();
        let lock = File::create(template.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !template.exists() {
            // The server's user may have no way into the checkout.
            let (dir, draft) = (self.empty_directory(), TempDir::new_in(&cache).unwrap());
            self.initialize(dir.path());
            copy_tree(&dir.path().join("data"), &draft.path().join("data"), &|_| ());
            std::fs::rename(draft.path().join("data"), &template).unwrap();
        }
        template
    }

    fn initialize(&self, dir: &Path) {
        let run = |command: &mut Command, input: &str| _ = Output::of(command, input.as_bytes()).exits(0);
        match self {
            Self::Postgres => {
                let mut initdb = self.on_files(&postgres_program("initdb"), dir);
                std::fs::write(dir.join("password"), PASSWORD).unwrap();
                self.give(&dir.join("password"));
                initdb.args(["--username", USER, "--pwfile=password", "--auth=scram-sha-256"]);
                run(initdb.args(["--encoding=UTF8", "--no-locale", "--no-sync"]), "");
                let mut alone = self.as_its_user(&self.program(), dir);
                run(alone.args(["--single", "-F", "-D", "data", "postgres"]), "CREATE DATABASE shop\n");
            }
            Self::MariaDb => {
                let mut install = self.on_files(&system_program("mariadb-install-db"), dir);
                run(install.args(["--skip-test-db", "--skip-name-resolve"]).args(self.light_settings()), "");
            }
            Self::Mysql(program) => {
                run(self.on_files(program, dir).arg("--initialize-insecure").args(self.light_settings()), "");
            }
        }
    }
}

/// Debian keeps these off the `PATH`, in a directory for each version. The newest is taken.
pub fn postgres_program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let servers = versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("postgres").exists());
    servers.max().map_or_else(|| system_program(name), |bin| bin.join(name))
}

/// An ordinary user's `PATH` may lack `/usr/sbin`.
pub fn system_program(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|dir| dir.join(name));
    places.find(|program| program.exists()).unwrap_or_else(|| panic!("{name} is missing: run this through make"))
}

pub fn log_to(command: &mut Command, dir: &Path) {
    let log = File::create(dir.join("log")).unwrap();
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
}

pub fn log_in(dir: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(dir.join("log")).unwrap()).into_owned()
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn path_option(name: &str, path: impl AsRef<Path>) -> String {
    format!("--{name}={}", path.as_ref().display())
}

fn copy_tree(from: &Path, to: &Path, after_each: &dyn Fn(&Path)) {
    if from.is_dir() {
        std::fs::create_dir(to).unwrap();
        for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
            copy_tree(&entry.path(), &to.join(entry.file_name()), after_each);
        }
    } else {
        std::fs::copy(from, to).unwrap();
    }
    after_each(to);
}
