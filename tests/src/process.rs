//! Child processes that end with their owner.

use std::net::TcpListener;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program())))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).expect("the process is ours");
    }

    pub fn is_alive(&mut self) -> bool {
        self.0.try_wait().expect("the process is ours").is_none()
    }

    pub fn wait(&mut self) -> ExitStatus {
        crate::eventually("a process to exit", || self.0.try_wait().expect("the process is ours"))
    }

    pub fn kill(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }

    /// A line of `/proc/<pid>/status` that is in kB, such as `VmRSS`, in bytes.
    pub fn memory(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).expect("Linux's /proc");
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).expect("a known name");
        line.trim().trim_end_matches(" kB").parse::<u64>().expect("a number") * 1024
    }

    /// The entries of a directory such as `fd` or `task` under `/proc/<pid>`.
    pub fn count(&self, directory: &str) -> usize {
        std::fs::read_dir(format!("/proc/{}/{directory}", self.0.id())).expect("Linux's /proc").count()
    }

    /// The CPU time of the threads that are alive.
    pub fn cpu(&self) -> Duration {
        cpu_of(Pid::from_child(&self.0))
    }

    /// The CPU time of its children, both those that are alive and those that it has reaped.
    pub fn children_cpu(&self) -> Duration {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).expect("Linux's /proc");
        // `cutime` and `cstime` are the 14th and 15th fields after the name.
        let fields = stat.rsplit_once(") ").expect("a name in brackets").1.split(' ');
        let ticks: u64 = fields.skip(13).take(2).map(|ticks| ticks.parse::<u64>().expect("a number")).sum();
        let reaped = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
        reaped + self.children().into_iter().map(cpu_of).sum()
    }

    /// It must be stopped first, so that it reaps none of them and their ids are not used again.
    pub fn kill_children(&self) {
        self.children().into_iter().for_each(|child| _ = kill_process(child, Signal::KILL));
    }

    fn children(&self) -> Vec<Pid> {
        let as_parent = format!("\nPPid:\t{}\n", self.0.id());
        let child = |entry: std::fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            std::fs::read_to_string(entry.path().join("status")).ok()?.contains(&as_parent).then_some(pid)
        };
        std::fs::read_dir("/proc").expect("Linux's /proc").flatten().filter_map(child).collect()
    }
}

fn cpu_of(process: Pid) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.as_raw_nonzero())).into_iter().flatten().flatten();
    let nanos = |stat: String| stat.split(' ').next()?.parse::<u64>().ok();
    Duration::from_nanos(
        threads.filter_map(|thread| nanos(std::fs::read_to_string(thread.path().join("schedstat")).ok()?)).sum(),
    )
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Below the range of outgoing connections, so that the port is still free when a server restarts on it. A Cluster
/// node also takes the port 10,000 above.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let port =
            (11_000 + (std::process::id().wrapping_mul(997).wrapping_add(NEXT.fetch_add(1, Relaxed))) % 10_000) as u16;
        if [port, port + 10_000].iter().all(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()) {
            return port;
        }
    }
}
