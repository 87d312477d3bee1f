//! `ondue dev`: the daemon with all that it needs on a laptop.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::run::{self, Run};
use super::settings::{FILE_NAME, File};
use super::{Outcome, print};
use crate::task::Key;

const DASHBOARD: &str = "127.0.0.1:7474";

pub fn run(mut run: Run) -> Outcome {
    if File::find()?.path.is_none() {
        write_settings(&run)?;
    }
    let file = File::find()?;
    run.daemon = run.daemon.or(&file)?;
    super::logging::start(&run.daemon)?;
    let plugins = run.directories.plugins(&file);
    std::fs::create_dir_all(&plugins).with_context(|| format!("cannot create {}", plugins.display()))?;

    let silent_port = crate::queue::loopback_port(run.target.url(&file))
        .filter(|port| TcpStream::connect(("localhost", *port)).is_err());
    let _redis = silent_port.map(|port| Redis::start(port, &file.dir().join(".ondue"))).transpose()?;

    let bound = match &run.daemon.listen {
        Some(listen) => {
            TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen} (give host:port)"))?
        }
        None => TcpListener::bind(DASHBOARD).or_else(|_| TcpListener::bind("127.0.0.1:0"))?,
    };
    let listen = bound.local_addr()?.to_string();
    drop(bound);
    // A token that the user chose may be a real one, and stays out of the terminal.
    let login = if run.daemon.token.is_none() {
        format!("#token={}", run.daemon.token.insert(Key::random().to_string()))
    } else {
        String::new()
    };
    print::note(format_args!("Dashboard: http://{listen}/{login}\nPlugins:   {}", plugins.display()));
    run.daemon.listen = Some(listen);
    run::serve(&run, &file, true)
}

/// So that other commands in this directory find the same Redis, queue and plugins.
fn write_settings(run: &Run) -> anyhow::Result<()> {
    let none = File::default();
    let mut settings = toml::Table::new();
    let url = run.target.url(&none);
    crate::queue::check_url(url)?;
    // The file may be committed, so a password stays out of it.
    if !url.contains(['@', '?']) {
        settings.insert("redis".into(), url.into());
    }
    settings.insert("queue".into(), run.target.names(&none).into());
    settings.insert("plugins".into(), run.directories.plugins(&none).display().to_string().into());
    let text = format!(
        "# Each flag of `ondue run` can be set here, with _ for -. Paths are relative to this file.\n{settings}"
    );
    std::fs::write(FILE_NAME, text).with_context(|| format!("cannot write {FILE_NAME}"))?;
    print::note(format_args!("Wrote {FILE_NAME}"));
    Ok(())
}

struct Redis(Child);

impl Redis {
    fn start(port: u16, dir: &Path) -> anyhow::Result<Self> {
        std::fs::create_dir_all(dir)
            .and_then(|()| std::fs::write(dir.join(".gitignore"), "*\n"))
            .with_context(|| dir.display().to_string())?;
        let spawn = |program| {
            let mut server = Command::new(program);
            server.args([
                "--bind",
                "127.0.0.1",
                "--port",
                &port.to_string(),
                "--appendonly",
                "yes",
                "--save",
                "",
                "--logfile",
                "redis.log",
            ]);
            // In a group of its own, Ctrl-C leaves it running until the daemon has handed its tasks back.
            server
                .current_dir(dir)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .process_group(0)
                .spawn()
        };
        let install = "no Redis answers and none is installed: run `sudo apt-get install redis-server` or `brew install redis`, or pass --redis";
        let mut redis = Self(spawn("redis-server").or_else(|_| spawn("valkey-server")).context(install)?);
        let deadline = Instant::now() + Duration::from_secs(10);
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            if redis.0.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("Redis did not start: see {}", dir.join("redis.log").display());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        print::note(format_args!("Started Redis on 127.0.0.1:{port}, with its data in {}", dir.display()));
        Ok(redis)
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        // SIGTERM makes it sync its file first.
        if matches!(self.0.try_wait(), Ok(None)) && kill_process(Pid::from_child(&self.0), Signal::TERM).is_ok() {
            _ = self.0.wait();
        }
    }
}
