//! The servers and daemons of one campaign, and what is done to them.

use std::os::unix::fs::PermissionsExt;

use ondue_tests::api::Api;
use ondue_tests::mock::Mock;
use ondue_tests::process::Signal;
use ondue_tests::proxy::Proxy;
use ondue_tests::servers::{self, Redis, Sentinels};
use ondue_tests::{World, component, ms, skew_clock, until};
use rand::RngExt;
use rand::rngs::StdRng;

const LEASE_MS: u64 = 2000;
/// The other nodes must hear of a failover before the next fault.
const GOSSIP: std::time::Duration = std::time::Duration::from_secs(2);
const PERSISTENT: [&str; 4] = ["--appendonly", "yes", "--appendfsync", "always"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Topology {
    /// Behind a proxy.
    Standalone,
    Sentinel,
    Cluster,
}

#[derive(Debug, Clone, Copy)]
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
}

pub struct Stage {
    pub daemons: Vec<Api>,
    pub world: World,
    /// Each attempt reports here, outside Redis.
    pub witness: Mock,
    proxy: Option<Proxy>,
    sentinels: Option<Sentinels>,
}

impl Stage {
    pub fn new(topology: Topology, binary: &[u8]) -> Self {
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
        world.plugin(
            "probe",
            "probe",
            &format!("{}allow_publish = [\"effects\"]\nbackoff = \"50ms\"", witness.grant()),
        );
        let mut stage = Self { daemons: Vec::new(), world, witness, proxy, sentinels };
        stage.daemons = (0..3).map(|index| stage.start_daemon(index)).collect();
        stage
    }

    /// Two of the three have clocks that are five minutes off.
    fn start_daemon(&self, index: usize) -> Api {
        let mut command = self.world.program(self.world.path("ondue"));
        command.args(["run", "--lease", &format!("{LEASE_MS}ms"), "--log-level", "warn", "--slots", "512"]);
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
                for request in ["\"wants\"", "\"endings\"", "\"chosen\"", "\"spare_ids\""] {
                    self.proxy.iter().for_each(|proxy| proxy.lose_reply_to(request));
                    last(100, 200);
                }
            }
            Fault::Failover => self.fail_over(),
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
        }
    }

    fn fail_over(&mut self) {
        let old = servers::owner(&self.world.servers, "ondue");
        self.world.servers[old].process.kill();
        // This waits until another server holds the queue.
        assert_ne!(servers::owner(&self.world.servers, "ondue"), old);
        // If it came back before they had all switched, a Sentinel could turn the new primary into its replica again.
        let old_port = self.world.servers[old].port;
        until("the Sentinels to switch", || self.sentinels.iter().all(|sentinels| !sentinels.any_names(old_port)));
        self.world.servers[old].restart();
        until("the old primary to follow the new", || self.world.servers[old].is_synced_replica());
        std::thread::sleep(GOSSIP);
    }
}
