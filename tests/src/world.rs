//! One test's own Redis, queue and working directory. With `TEST_CLUSTER=1` the Redis is a Cluster of three.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ondue::{Added, Counts, Cursor, Filter, NewTask, PluginReport, Queue, Scope, State, Stats, Task};
use redis::ToRedisArgs;
use serde_json::Value;
use tempfile::TempDir;

use crate::servers::{self, Redis};
use crate::{Daemon, block_on, built, component, eventually, root, until};

pub struct World {
    pub servers: Vec<Redis>,
    pub url: String,
    pub queue: Queue,
    pub dir: TempDir,
    daemons: AtomicU32,
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command, stdin: &[u8]) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut pipe = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            // The command may rightly stop reading.
            scope.spawn(move || _ = pipe.write_all(stdin));
            child.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A task for the probe, whose `param` is its steps.
pub fn probe(steps: Value) -> NewTask {
    task("probe", steps)
}

pub fn task(executor: &str, param: Value) -> NewTask {
    NewTask::new(executor, &param).unwrap()
}

#[track_caller]
pub fn result(task: &Task) -> Value {
    serde_json::from_str(task.result.as_ref().unwrap_or_else(|| panic!("no result: {task:?}")).get()).unwrap()
}

#[track_caller]
pub fn error(task: &Task) -> &str {
    task.error.as_deref().unwrap_or_else(|| panic!("no error: {task:?}"))
}

impl Default for World {
    fn default() -> Self {
        Self::with("ondue", &[])
    }
}

impl World {
    pub fn with(queue: &str, redis_arguments: &[&str]) -> Self {
        let on_cluster = std::env::var_os("TEST_CLUSTER").is_some();
        let servers =
            if on_cluster { servers::cluster(false, redis_arguments) } else { vec![Redis::start(redis_arguments)] };
        // On a Cluster, a node that does not hold the queue.
        let url = servers[(servers::owner(&servers, queue) + 1) % servers.len()].url();
        Self::on(servers, url, queue)
    }

    /// On one server whatever `TEST_CLUSTER` says, for a test of the connection itself.
    pub fn standalone(redis_arguments: &[&str]) -> Self {
        let redis = Redis::start(redis_arguments);
        let url = redis.url();
        Self::on(vec![redis], url, "ondue")
    }

    pub fn on(servers: Vec<Redis>, url: String, queue: &str) -> Self {
        let dir = TempDir::new().unwrap();
        std::fs::create_dir(dir.path().join("plugins")).unwrap();
        Self { queue: block_on(Queue::connect(&url, queue)).unwrap(), servers, url, dir, daemons: AtomicU32::new(0) }
    }

    /// A world whose daemon serves the probe with this manifest.
    pub fn with_probe(manifest: &str) -> (Self, Daemon) {
        let world = Self::default();
        world.plugin("probe", "probe", manifest);
        let daemon = world.daemon(&[]);
        (world, daemon)
    }

    /// The server that holds the queue.
    pub fn redis(&self) -> &Redis {
        self.redis_for(self.queue.name())
    }

    pub fn redis_for(&self, key: impl ToRedisArgs) -> &Redis {
        &self.servers[servers::owner(&self.servers, key)]
    }

    pub fn redis_mut(&mut self) -> &mut Redis {
        let index = servers::owner(&self.servers, self.queue.name());
        &mut self.servers[index]
    }

    pub fn key(&self, name: &str) -> String {
        format!("{{{}}}:{name}", self.queue.name())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    /// Puts the file in place in one step.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let (draft, path) = (self.path(".draft"), self.path(path));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&draft, contents).unwrap();
        std::fs::rename(draft, path).unwrap();
    }

    /// An empty manifest means none.
    pub fn plugin(&self, executor: &str, component_name: &str, manifest: &str) {
        if !manifest.is_empty() {
            self.write(&format!("plugins/{executor}.toml"), manifest);
        }
        self.write(&format!("plugins/{executor}.wasm"), std::fs::read(component(component_name)).unwrap());
    }

    /// Makes the executors `<prefix>0`, `<prefix>1`... which share the component of `executor`, and returns their names.
    pub fn aliases(&self, prefix: &str, count: usize, executor: &str, manifest: &str) -> Vec<String> {
        let names: Vec<String> = (0..count).map(|index| format!("{prefix}{index}")).collect();
        for name in &names {
            self.write(&format!("plugins/{name}.toml"), format!("component = \"{executor}.wasm\"\n{manifest}"));
        }
        names
    }

    /// Any program, in this world's directory and with its settings.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        std::env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"ONDUE_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command
            .current_dir(&self.dir)
            .env("ONDUE_REDIS", &self.url)
            .env("ONDUE_QUEUE", self.queue.name())
            .env("TZ", "UTC");
        command.env("ONDUE_CACHE_DIR", root().join("target/test-cache"));
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(built("target/release/ondue"));
        command.args(arguments);
        command
    }

    /// `ondue run` under a limit of the shell's, such as `-n 1024`.
    pub fn run_under_ulimit(&self, limit: &str) -> Command {
        let mut command = self.program("sh");
        command.args(["-c", &format!(r#"ulimit {limit} && exec "$0" run "$@""#)]).arg(built("target/release/ondue"));
        command
    }

    pub fn ondue(&self, arguments: &[&str]) -> Output {
        Output::of(&mut self.command(arguments), b"")
    }

    /// Returns once the daemon has loaded or refused every plugin.
    pub fn daemon(&self, arguments: &[&str]) -> Daemon {
        self.daemon_from(&mut self.command(&[&["run"], arguments].concat()))
    }

    pub fn daemon_from(&self, command: &mut Command) -> Daemon {
        let mut daemon = self.spawn(command);
        let files = std::fs::read_dir(self.path("plugins")).unwrap().map(|file| file.unwrap().path());
        let is_plugin =
            |path: &PathBuf| path.extension().is_some_and(|extension| extension == "wasm" || extension == "toml");
        let executors: std::collections::BTreeSet<_> =
            files.filter(is_plugin).map(|path| path.with_extension("")).collect();
        until("the daemon to load its plugins", || {
            assert!(daemon.process.is_alive(), "the daemon exited");
            let is_ready = |plugins: Vec<PluginReport>| {
                plugins.len() >= executors.len() && !plugins.iter().any(PluginReport::is_loading)
            };
            self.report(&daemon).is_some_and(is_ready)
        });
        daemon
    }

    pub fn spawn(&self, command: &mut Command) -> Daemon {
        Daemon::spawn(command, self.path(&format!("daemon-{}.log", self.daemons.fetch_add(1, Relaxed))))
    }

    pub fn report(&self, daemon: &Daemon) -> Option<Vec<PluginReport>> {
        let daemons = block_on(self.queue.daemons()).ok()?;
        Some(daemons.into_iter().find(|report| report.pid == daemon.process.0.id())?.plugins)
    }

    #[track_caller]
    pub fn wait_for_plugin(
        &self,
        daemon: &Daemon,
        executor: &str,
        check: impl Fn(&PluginReport) -> bool,
    ) -> PluginReport {
        let find = || self.report(daemon)?.into_iter().find(|plugin| plugin.executor == executor && check(plugin));
        eventually(&format!("a change of the plugin {executor}"), find)
    }

    #[track_caller]
    pub fn add(&self, task: NewTask) -> String {
        block_on(self.queue.add(task)).unwrap().id
    }

    #[track_caller]
    pub fn add_all(&self, tasks: impl IntoIterator<Item = NewTask>) -> Vec<Added> {
        block_on(self.queue.add_all(&tasks.into_iter().collect::<Vec<_>>())).unwrap()
    }

    /// Pauses these executors and the intake.
    pub fn pause_all(&self, executors: &[String]) {
        let scopes = executors.iter().map(|executor| Scope::Executor(executor)).chain([Scope::Intake]);
        block_on(futures_util::future::try_join_all(scopes.map(|scope| self.queue.pause(scope)))).unwrap();
    }

    /// Lifts every hold at one instant, which no command does.
    pub fn resume_all(&self) {
        let version: u64 = self.redis().call(("GET", self.key("holds-version")));
        self.redis().run(("DEL", self.key("holds")));
        self.redis().run(("SET", self.key("holds-version"), version + 1));
    }

    pub fn zadd(&self, score: impl ToRedisArgs, member: impl AsRef<[u8]>) {
        self.redis().run(("ZADD", self.queue.name(), score, member.as_ref()));
    }

    #[track_caller]
    pub fn show(&self, id: &str) -> Task {
        block_on(self.queue.show(id)).unwrap().unwrap_or_else(|| panic!("no task is {id}"))
    }

    #[track_caller]
    pub fn wait_until(&self, id: &str, check: impl Fn(&Task) -> bool) -> Task {
        eventually(&format!("a change of the task {id}"), || block_on(self.queue.show(id)).ok()?.filter(&check))
    }

    /// Fails at once if the task finishes in another state.
    #[track_caller]
    pub fn wait_for(&self, id: &str, state: State) -> Task {
        let task = self.wait_until(id, |task| task.state == state || task.state.is_finished());
        assert_eq!(task.state, state, "{task:?}");
        task
    }

    /// Adds a task and waits for it to end in this state.
    #[track_caller]
    pub fn run(&self, task: NewTask, state: State) -> Task {
        self.wait_for(&self.add(task), state)
    }

    /// The probe's result for these steps.
    #[track_caller]
    pub fn ask(&self, steps: Value) -> Value {
        result(&self.run(probe(steps), State::Done))
    }

    #[track_caller]
    pub fn stats(&self) -> Stats {
        block_on(self.queue.stats()).unwrap()
    }

    #[track_caller]
    pub fn wait_for_counts(&self, check: impl Fn(Counts) -> bool) -> Counts {
        eventually("the counts to change", || {
            Some(block_on(self.queue.stats()).ok()?.counts).filter(|counts| check(*counts))
        })
    }

    /// Waits until nothing is pending.
    #[track_caller]
    pub fn drain(&self) -> Counts {
        self.wait_for_counts(|counts| counts.incoming + counts.scheduled + counts.running == 0)
    }

    pub fn list(&self, state: State) -> Vec<Task> {
        block_on(self.queue.list(&Filter::default().state(state), Cursor::default(), usize::MAX)).unwrap().tasks
    }

    /// A stream's messages, oldest first.
    pub fn stream(&self, name: &str) -> Vec<std::collections::BTreeMap<String, String>> {
        let entries: Vec<redis::Value> = self.redis().call(("XRANGE", self.key(&format!("stream:{name}")), "-", "+"));
        entries.into_iter().map(|entry| redis::from_redis_value::<(String, _)>(entry).unwrap().1).collect()
    }

    /// The `text` of each message that the probe has published.
    pub fn published(&self, name: &str) -> Vec<String> {
        self.stream(name).into_iter().map(|mut fields| fields.remove("text").unwrap()).collect()
    }
}
