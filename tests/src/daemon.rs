//! A running `ondue run`, with its log.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::process::{Process, Signal};
use crate::until;

pub struct Daemon {
    pub process: Process,
    log: PathBuf,
}

impl Daemon {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = std::fs::File::create(&log).unwrap();
        Self {
            process: Process::spawn(command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file)),
            log,
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    /// Ends it with SIGTERM, and checks that it exits cleanly.
    pub fn stop(&mut self) {
        self.process.signal(Signal::TERM);
        assert!(self.process.wait().success());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> =
                log.lines().rev().take(20).map(|line| &line[..line.floor_char_boundary(300)]).collect();
            eprintln!("--- the end of a daemon's log\n{}", lines.into_iter().rev().collect::<Vec<_>>().join("\n"));
        }
    }
}
