//! The servers and daemons of one campaign, and what is done to them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

use ondue::{Durability, Options, Queue};
use ondue_tests::api::Api;
use ondue_tests::databases::Kind;
use ondue_tests::mock::Mock;
use ondue_tests::process::Signal;
use ondue_tests::proxy::Proxy;
use ondue_tests::servers::{self, Redis, Sentinels};
use ondue_tests::{World, block_on, component, ms, skew_clock, until};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::shop::Shop;

const LEASE_MS: u64 = 2000;
/// The other nodes must hear of a failover before the next fault.
const GOSSIP: std::time::Duration = std::time::Duration::from_secs(2);
/// Long enough for tasks and their follow-ups to run, and too short for anyone to take the replica for dead.
const LOST_WINDOW: std::time::Duration = std::time::Duration::from_millis(700);
const PERSISTENT: [&str; 4] = ["--appendonly", "yes", "--appendfsync", "always"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Topology {
    /// Behind a proxy.
    Standalone,
    Sentinel,
    Cluster,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Kill,
    /// Past the lease.
    Freeze,
    /// All but one, so that some frozen daemon surely holds tasks.
    FreezeAll,
    SwapPlugin,
    FlushScripts,
    FillMemory,
    RestartRedis,
    DropConnections,
    BlackHole,
    LoseReplies,
    /// The primary is killed.
    Failover,
    /// The primary is replaced while it is up.
    PlannedFailover,
    Reshard,
    /// The primary is killed after it has worked for a while without its replica.
    LossyFailover,
    CrashDatabase,
    DropDatabaseConnections,
    LoseCommitReplies,
    /// A `COMMIT` arrives after its daemon has been killed, and its lease has run out.
    LateCommit,
}

impl Topology {
    pub fn faults(self) -> Vec<Fault> {
        use Fault::*;
        let own: &[Fault] = match self {
            Self::Standalone => &[RestartRedis, DropConnections, BlackHole, LoseReplies, FillMemory, FreezeAll],
            Self::Sentinel => &[Failover, PlannedFailover],
            Self::Cluster => &[Failover, PlannedFailover, Reshard],
        };
        [&[Kill, Freeze, SwapPlugin, FlushScripts], own].concat()
    }

    /// The short form takes only those of the other faults that bear most on a commit.
    pub fn faults_with_database(self, is_short: bool) -> Vec<Fault> {
        use Fault::*;
        let (own, few): (_, &[Fault]) = match self {
            Self::Standalone => (LateCommit, &[Kill, Freeze, RestartRedis, LoseReplies]),
            Self::Sentinel | Self::Cluster => (LossyFailover, &[]),
        };
        let others = if is_short { few.to_vec() } else { self.faults() };
        [vec![own, CrashDatabase, DropDatabaseConnections, LoseCommitReplies], others].concat()
    }
}

pub struct Stage {
    pub topology: Topology,
    daemons: Vec<Api>,
    pub world: World,
    /// Each attempt reports here, outside Redis.
    pub witness: Mock,
    proxy: Option<Proxy>,
    sentinels: Option<Sentinels>,
    shop: Option<Shop>,
}

impl Stage {
    pub fn new(topology: Topology, database: Option<Kind>, binary: &[u8]) -> Self {
        let (sentinels, servers) = match topology {
            Topology::Standalone => (None, vec![Redis::start(&PERSISTENT)]),
            Topology::Sentinel => {
                let (sentinels, servers) = Sentinels::start(1, &PERSISTENT);
                (Some(sentinels), servers)
            }
            Topology::Cluster => (None, servers::cluster(true, &PERSISTENT)),
        };
        let proxy = (topology == Topology::Standalone).then(|| Proxy::to(servers[0].port));
        let url = proxy.as_ref().map(Proxy::url).or(sentinels.as_ref().map(Sentinels::url)).unwrap_or(servers[0].url());
        let (world, witness) = (World::on(servers, url, "ondue"), Mock::default());
        world.write("ondue", binary);
        std::fs::set_permissions(world.path("ondue"), std::fs::Permissions::from_mode(0o755)).unwrap();
        let shop = database.map(Shop::start);
        let manifest = format!(
            "{}allow_publish = [\"effects\", \"changed\"]\nallow_schedule = [\"probe\"]\nbackoff = \"50ms\"\n{}",
            witness.grant(),
            shop.as_ref().map(|shop| shop.grant(&world)).unwrap_or_default()
        );
        world.plugin("probe", "probe", &manifest);
        let mut stage = Self { topology, daemons: Vec::new(), world, witness, proxy, sentinels, shop };
        stage.daemons = (0..3).map(|index| stage.start_daemon(index)).collect();
        stage
    }

    pub fn shop(&self) -> &Shop {
        self.shop.as_ref().expect("a campaign with a database")
    }

    /// A producer's client. Where there are failovers, they cannot undo what it has acknowledged.
    pub fn client(&self) -> Queue {
        let mut options = Options::default();
        options.durability =
            if self.topology == Topology::Standalone { Durability::Primary } else { Durability::Replica };
        options.timeout = ms(2000);
        block_on(Queue::connect_with(&self.world.url, "ondue", options)).unwrap()
    }

    /// A violation for each daemon that has not become ready again by itself.
    pub fn broken_daemons(&mut self) -> Vec<String> {
        let violation = |api: &mut Api| {
            let patience = Instant::now() + ms(20_000);
            while api.daemon.process.is_alive() && !api.is_ready() && Instant::now() < patience {
                std::thread::sleep(ms(50));
            }
            (!api.is_ready()).then(|| "a daemon needs a restart".to_owned())
        };
        self.daemons.iter_mut().filter_map(violation).collect()
    }

    /// Copies the logs of the database and of every daemon, dead or alive.
    pub fn save_logs(&self, dir: &Path) {
        for file in std::fs::read_dir(&self.world.dir).unwrap().map(Result::unwrap) {
            if file.path().extension().is_some_and(|extension| extension == "log") {
                std::fs::copy(file.path(), dir.join(file.file_name())).unwrap();
            }
        }
        self.shop.iter().for_each(|shop| std::fs::write(dir.join("database.log"), shop.db.log()).unwrap());
    }

    /// Two of the three have clocks that are five minutes off.
    fn start_daemon(&self, index: usize) -> Api {
        let mut command = self.world.program(self.world.path("ondue"));
        command.args(["run", "--lease", &format!("{LEASE_MS}ms"), "--log-level", "warn", "--slots", "512"]);
        if let Some(shop) = &self.shop {
            command.args(["--outbox", &shop.outbox_url(), "--keep-done", "1000000"]);
            command.args(["--durability", if self.topology == Topology::Standalone { "primary" } else { "replica" }]);
        }
        if let Some(offset) = [None, Some("+5m"), Some("-5m")][index] {
            skew_clock(&mut command, offset);
        }
        Api::start(&self.world, &mut command)
    }

    pub fn apply(&mut self, fault: Fault, random: &mut StdRng) {
        let victim = random.random_range(0..3);
        let mut last = |from, to| std::thread::sleep(ms(random.random_range(from..to)));
        match fault {
            Fault::Kill => {
                self.daemons[victim].daemon.process.kill();
                self.daemons[victim] = self.start_daemon(victim);
            }
            Fault::Freeze | Fault::FreezeAll => {
                let is_frozen = |index: &usize| (*index == victim) == matches!(fault, Fault::Freeze);
                let signal = |signal| {
                    (0..3).filter(is_frozen).for_each(|index| self.daemons[index].daemon.process.signal(signal))
                };
                signal(Signal::STOP);
                last(LEASE_MS * 2, LEASE_MS * 5 / 2);
                signal(Signal::CONT);
            }
            Fault::SwapPlugin => {
                let custom_section = [&[0, 10, 1, b'v'][..], &random.random::<[u8; 8]>()].concat();
                self.world
                    .write("plugins/probe.wasm", [std::fs::read(component("probe")).unwrap(), custom_section].concat());
            }
            Fault::FlushScripts => self.world.redis().run(("SCRIPT", "FLUSH")),
            Fault::FillMemory => {
                self.world.redis().run(("CONFIG", "SET", "maxmemory", 1));
                last(500, 1500);
                self.world.redis().run(("CONFIG", "SET", "maxmemory", 0));
            }
            Fault::RestartRedis => {
                self.world.redis_mut().process.kill();
                last(100, LEASE_MS * 3 / 2);
                self.world.redis_mut().restart();
            }
            Fault::DropConnections => self.proxy.iter().for_each(Proxy::drop_connections),
            Fault::BlackHole => self.proxy.iter().for_each(Proxy::black_hole_connections),
            Fault::LoseReplies => {
                let own =
                    if self.shop.is_some() { &["\"with_effects\"", "\"row_keys\""][..] } else { &["\"spare_ids\""] };
                for request in [&["\"wants\"", "\"endings\"", "\"chosen\""], own].concat() {
                    self.proxy.iter().for_each(|proxy| proxy.lose_reply_to(request));
                    last(100, 200);
                }
            }
            Fault::Failover => self.fail_over(false),
            Fault::LossyFailover => self.fail_over(true),
            Fault::PlannedFailover => {
                match &self.sentinels {
                    Some(sentinels) => sentinels.fail_over(&self.world.servers),
                    None => servers::hand_over(&self.world.servers, "ondue"),
                }
                std::thread::sleep(GOSSIP);
            }
            Fault::Reshard => {
                let (servers, from) = (&self.world.servers, self.world.redis());
                let others: Vec<&Redis> =
                    servers.iter().filter(|server| server.port != from.port && server.is_primary()).collect();
                servers::move_slot("ondue", from, others[victim % 2], servers);
            }
            Fault::CrashDatabase => {
                let outage = ms(random.random_range(100..LEASE_MS * 3 / 2));
                self.shop.iter_mut().for_each(|shop| shop.crash(outage));
            }
            Fault::DropDatabaseConnections => {
                for _ in 0..3 {
                    self.shop().drop_connections();
                    last(200, 400);
                }
            }
            Fault::LoseCommitReplies => self.shop().lose_commit_replies(20),
            Fault::LateCommit => {
                let mut successors = Vec::new();
                self.shop().hold_commit(|| {
                    // Any of them may have sent it.
                    self.daemons.iter().for_each(|api| api.daemon.process.signal(Signal::KILL));
                    successors.extend((0..3).map(|index| self.start_daemon(index)));
                    last(LEASE_MS * 3 / 2, LEASE_MS * 2);
                });
                self.daemons = successors;
            }
        }
    }

    fn fail_over(&mut self, loses_writes: bool) {
        let old = servers::owner(&self.world.servers, "ondue");
        let old_port = self.world.servers[old].port;
        let follows = |server: &Redis| server.info("master_port") == Some(old_port);
        let cut_off = self.world.servers.iter().position(follows).filter(|_| loses_writes);
        assert_eq!(cut_off.is_some(), loses_writes, "the primary has no replica");
        if let Some(replica) = cut_off {
            self.world.servers[replica].process.signal(Signal::STOP);
            self.world.servers[old].run(("CLIENT", "KILL", "TYPE", "replica"));
            std::thread::sleep(LOST_WINDOW);
        }
        self.world.servers[old].process.kill();
        cut_off.iter().for_each(|replica| self.world.servers[*replica].process.signal(Signal::CONT));
        // This waits until another server holds the queue.
        assert_ne!(servers::owner(&self.world.servers, "ondue"), old);
        // If it came back before they had all switched, a Sentinel could turn the new primary into its replica again.
        until("the Sentinels to switch", || self.sentinels.iter().all(|sentinels| !sentinels.any_names(old_port)));
        self.world.servers[old].restart();
        until("the old primary to follow the new", || self.world.servers[old].is_synced_replica());
        std::thread::sleep(GOSSIP);
    }
}
