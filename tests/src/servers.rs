//! Redis servers: one alone, a Cluster, or a primary and replica under Sentinel.
//! `TEST_REDIS_SERVER` names the program, for other versions and Valkey.

use std::process::{Command, Stdio};

use redis::{Connection, FromRedisValue, InfoDict, RedisResult, ToRedisArgs};
use tempfile::TempDir;

use crate::process::{Process, free_port};
use crate::{eventually, ms, until};

pub struct Redis {
    pub port: u16,
    pub process: Process,
    dir: TempDir,
    arguments: Vec<String>,
}

impl Redis {
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_with("save \"\"\nrepl-diskless-sync-delay 0\n", arguments)
    }

    fn start_with(config: &str, arguments: &[&str]) -> Self {
        let (port, dir) = (free_port(), TempDir::new().unwrap());
        std::fs::write(
            dir.path().join("redis.conf"),
            format!("bind 127.0.0.1\nport {port}\nlogfile redis.log\n{config}"),
        )
        .unwrap();
        let arguments: Vec<String> = arguments.iter().map(|argument| argument.to_string()).collect();
        let mut redis = Self { port, process: Self::spawn(&dir, &arguments), dir, arguments };
        redis.wait_until_up();
        redis
    }

    fn spawn(dir: &TempDir, arguments: &[String]) -> Process {
        let program = std::env::var("TEST_REDIS_SERVER").unwrap_or("redis-server".into());
        Process::spawn(Command::new(program).arg("./redis.conf").args(arguments).current_dir(dir).stdin(Stdio::null()))
    }

    fn wait_until_up(&mut self) {
        until("Redis to start", || {
            assert!(self.process.is_alive(), "{:?}", std::fs::read_to_string(self.dir.path().join("redis.log")));
            self.try_call::<String>("PING").err().is_none_or(|error| error.code() == Some("NOAUTH"))
        });
    }

    /// Kills it if it runs, and starts it on the same port and files.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::spawn(&self.dir, &self.arguments);
        self.wait_until_up();
    }

    /// Where it keeps its files.
    pub fn dir(&self) -> &std::path::Path {
        self.dir.path()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> RedisResult<Connection> {
        let connection = redis::Client::open(self.url())?.get_connection_with_timeout(ms(10_000))?;
        connection.set_read_timeout(Some(ms(30_000)))?;
        Ok(connection)
    }

    /// The command is a tuple, as in `call(("ZCARD", key))`.
    pub fn try_call<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> RedisResult<T> {
        redis::Cmd::new().arg(command).query(&mut self.connection()?)
    }

    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> T {
        eventually("Redis to serve", || match self.try_call(&command) {
            Err(error) if error.code() == Some("CLUSTERDOWN") => None,
            reply => Some(reply),
        })
        .unwrap()
    }

    #[track_caller]
    pub fn run(&self, command: impl ToRedisArgs) {
        self.call::<redis::Value>(command);
    }

    pub fn info<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        self.try_call::<InfoDict>(("INFO", "all")).ok()?.get(field)
    }

    /// How many times it has run a command, in scripts too.
    pub fn calls(&self, command: &str) -> u64 {
        let line = self.info::<String>(&format!("cmdstat_{command}")).unwrap_or("calls=0".into());
        line.split([',', '=']).nth(1).unwrap().parse().unwrap()
    }

    pub fn is_primary(&self) -> bool {
        self.info::<String>("role").as_deref() == Some("master")
    }

    pub fn is_synced_replica(&self) -> bool {
        self.info::<String>("master_link_status").as_deref() == Some("up")
    }

    pub fn node_id(&self) -> String {
        self.call(("CLUSTER", "MYID"))
    }
}

/// Three primaries, then with `replicas` one replica of each.
pub fn cluster(replicas: bool, arguments: &[&str]) -> Vec<Redis> {
    let settings =
        ["--cluster-enabled", "yes", "--cluster-node-timeout", "2000", "--cluster-require-full-coverage", "no"];
    let nodes: Vec<Redis> =
        (0..if replicas { 6 } else { 3 }).map(|_| Redis::start(&[&settings, arguments].concat())).collect();
    for (index, node) in nodes.iter().enumerate() {
        node.run(("CLUSTER", "SET-CONFIG-EPOCH", index + 1));
        if index < 3 {
            node.run(("CLUSTER", "ADDSLOTS", (index * 16384 / 3..(index + 1) * 16384 / 3).collect::<Vec<_>>()));
        }
    }
    for (index, node) in nodes.iter().enumerate() {
        nodes[..index].iter().for_each(|other| node.run(("CLUSTER", "MEET", "127.0.0.1", other.port)));
    }
    for (primary, replica) in nodes.iter().zip(nodes.iter().skip(3)) {
        until("a replica to attach", || replica.try_call::<()>(("CLUSTER", "REPLICATE", primary.node_id())).is_ok());
    }
    let is_formed = |node: &Redis| {
        ["cluster_state:ok", "cluster_slots_ok:16384"]
            .iter()
            .all(|fact| node.call::<String>(("CLUSTER", "INFO")).contains(fact))
    };
    until("the Cluster to form", || nodes.iter().all(is_formed) && nodes[3..].iter().all(Redis::is_synced_replica));
    nodes
}

/// The index of the server that holds a key now.
pub fn owner(nodes: &[Redis], key: impl ToRedisArgs) -> usize {
    if nodes.len() == 1 {
        return 0;
    }
    let holds = |node: &Redis| node.try_call::<bool>(("EXISTS", &key)).is_ok() && node.is_primary();
    eventually("a server to hold the key", || nodes.iter().position(holds))
}

/// A planned failover of the Cluster's primary that holds a key.
pub fn hand_over(nodes: &[Redis], key: &str) {
    let old = &nodes[owner(nodes, key)];
    let follows = |node: &&Redis| node.info("master_port") == Some(old.port) && node.is_synced_replica();
    eventually("a replica", || nodes.iter().find(follows)).run(("CLUSTER", "FAILOVER"));
    until("the old primary to follow the new", || old.is_synced_replica());
}

/// Moves the slot of `key` to another primary, a few keys at a time.
pub fn move_slot(key: &str, from: &Redis, to: &Redis, others: &[Redis]) {
    let slot: u16 = from.call(("CLUSTER", "KEYSLOT", key));
    to.run(("CLUSTER", "SETSLOT", slot, "IMPORTING", from.node_id()));
    from.run(("CLUSTER", "SETSLOT", slot, "MIGRATING", to.node_id()));
    while let keys @ [_, ..] = from.call::<Vec<Vec<u8>>>(("CLUSTER", "GETKEYSINSLOT", slot, 20)).as_slice() {
        from.run(("MIGRATE", "127.0.0.1", to.port, "", 0, 20_000, "KEYS", keys));
    }
    for node in [to, from].into_iter().chain(others) {
        // A replica refuses, and hears of it from its primary.
        _ = node.try_call::<()>(("CLUSTER", "SETSLOT", slot, "NODE", to.node_id()));
    }
}

pub struct Sentinels(pub Vec<Redis>);

impl Sentinels {
    /// Returns the primary and its replicas too.
    pub fn start(replicas: usize, arguments: &[&str]) -> (Self, Vec<Redis>) {
        let servers: Vec<Redis> = (0..=replicas).map(|_| Redis::start(arguments)).collect();
        servers[1..].iter().for_each(|replica| replica.run(("REPLICAOF", "127.0.0.1", servers[0].port)));
        until("the replicas to sync", || servers[1..].iter().all(Redis::is_synced_replica));
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 4000\n",
            servers[0].port
        );
        let sentinels: Vec<Redis> = (0..3).map(|_| Redis::start_with(&config, &["--sentinel"])).collect();
        let sees_all = |sentinel: &Redis| {
            sentinel
                .info::<String>("master0")
                .is_some_and(|line| line.contains(&format!("slaves={replicas},sentinels=3")))
        };
        until("the Sentinels to meet", || sentinels.iter().all(sees_all));
        (Self(sentinels), servers)
    }

    pub fn url(&self) -> String {
        let nodes: Vec<String> = self.0.iter().map(|sentinel| format!("127.0.0.1:{}", sentinel.port)).collect();
        format!("redis+sentinel://{}/main", nodes.join(","))
    }

    /// A planned failover, led by the last Sentinel. Returns once the old primary has become a replica.
    pub fn fail_over(&self, servers: &[Redis]) {
        let old = servers.iter().find(|server| server.port == self.primary_port()).unwrap();
        // A Sentinel refuses until it has heard from a replica that is fit.
        until("the failover to begin", || self.0[2].try_call::<()>(("SENTINEL", "FAILOVER", "main")).is_ok());
        until("the old primary to follow the new", || old.is_synced_replica());
    }

    /// As the first Sentinel has it.
    pub fn primary_port(&self) -> u16 {
        self.primary_ports().next().unwrap()
    }

    /// Whether any Sentinel holds this to be the primary's port.
    pub fn any_names(&self, port: u16) -> bool {
        self.primary_ports().any(|named| named == port)
    }

    fn primary_ports(&self) -> impl Iterator<Item = u16> {
        self.0.iter().map(|sentinel| sentinel.call::<(String, u16)>(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")).1)
    }
}
