//! Wiring a daemon together, and the order in which it starts and stops.

mod cron;
mod heartbeat;
mod manifests;
mod receipts;
pub mod relay;
mod sweeper;
mod trimmer;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::{join, join_all, try_join_all};
use tokio::sync::RwLock;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::database::Address;
use crate::queue::daemons::{Presence, Retention};
use crate::queue::{self, Error, Queue, persist};
use crate::registry::{self, KnownManifests, Plugins};
use crate::sandbox::Sandbox;
use crate::sandbox::budget::Budget;
use crate::task::attempt::Interruption;
use crate::task::report;
use crate::worker::runner::Runners;
use crate::worker::{self, Worker, admission};

/// How long the last calls to Redis may take. With the default 25 s it stays within Kubernetes's 30.
const FAREWELL: Duration = Duration::from_secs(3);
/// A worker that has had no answer for this long is not ready. It is the longest that one try of a call takes.
const STALL: Duration = Duration::from_secs(5);
/// How often a daemon that stands by asks whether the older ones have stopped.
const STANDBY_POLL: Duration = Duration::from_millis(100);

pub struct Config {
    pub plugins: PathBuf,
    pub lease: Duration,
    pub retention: Retention,
    pub slots: usize,
    pub memory_budget: usize,
    pub cache_dir: Option<PathBuf>,
    pub scan_interval: Duration,
    pub shutdown_timeout: Duration,
    pub allow_eviction: bool,
    pub outbox: Option<Address>,
}

pub struct Daemon {
    config: Config,
    identity: report::Daemon,
    host: worker::Host,
    known_manifests: Arc<KnownManifests>,
    queues: Vec<Served>,
    /// Cancelled when running attempts get no more time.
    interrupting: CancellationToken,
    /// A bulk change holds this for reading, so that the daemon can wait for them all before it exits.
    pub bulk_changes: Arc<RwLock<()>>,
}

struct Served {
    queue: Queue,
    settings: worker::Settings,
    /// Empty until the queue is in this release's format.
    worker: OnceLock<Arc<Worker>>,
    relay: OnceLock<Arc<relay::Relay>>,
}

impl Daemon {
    /// Guests have threads of their own, so however busy they are, the caller's runtime keeps leases and intake going.
    pub async fn new(config: Config, queues: &[(Queue, admission::Settings)]) -> anyhow::Result<Arc<Self>> {
        let mut recorded = BTreeMap::new();
        for (queue, _) in queues {
            check(queue, config.allow_eviction).await?;
            recorded.insert(queue.name().to_owned(), queue.executors_with_manifests().await?);
        }
        let sandbox = Arc::new(Sandbox::new(config.slots, config.cache_dir.as_deref())?);
        let (dir, cache_dir) = (config.plugins.clone(), config.cache_dir.as_deref());
        let (plugins, known_manifests) =
            registry::watch(dir, cache_dir, config.scan_interval, sandbox.clone(), recorded)?;
        let host = worker::Host {
            plugins,
            runners: Runners::new(sandbox, Budget::new(config.slots, config.memory_budget))?,
            stopping: CancellationToken::new(),
        };
        let served = queues.iter().map(|(queue, admission)| Served {
            queue: queue.on_own_connection(None),
            settings: worker::Settings { lease: config.lease, admission: *admission, queues: queues.len() },
            worker: OnceLock::new(),
            relay: OnceLock::new(),
        });
        let (queues, identity) = (served.collect(), heartbeat::identity());
        Ok(Arc::new(Self {
            config,
            identity,
            host,
            known_manifests,
            queues,
            interrupting: CancellationToken::new(),
            bulk_changes: Arc::default(),
        }))
    }

    /// Serves until `signal` ends. If it ends a second time, running attempts get no more time.
    pub async fn run(&self, mut signal: impl AsyncFnMut()) -> anyhow::Result<()> {
        let stop = async {
            signal().await;
            tracing::info!("stopping: running attempts have {:?} to finish", self.config.shutdown_timeout);
            self.host.stopping.cancel();
            _ = timeout(self.config.shutdown_timeout, signal()).await;
            self.interrupting.cancel();
            tokio::time::sleep(FAREWELL).await;
        };
        let serve = async {
            try_join_all(self.queues.iter().map(|served| self.serve(served))).await?;
            let no_bulk_changes = self.bulk_changes.write().map(drop);
            if self.interrupting.run_until_cancelled(no_bulk_changes).await.is_none()
                && self.bulk_changes.try_write().is_err()
            {
                tracing::warn!("a bulk change has not finished, and stops here: send it again for the rest");
            }
            anyhow::Ok(())
        };
        tokio::select! {
            served = serve => served?,
            () = self.host.runners.panicked.cancelled() => bail!("a loop that runs guests crashed"),
            () = stop => tracing::warn!("Redis did not answer, so any task still held comes back when its lease runs out"),
        }
        tracing::info!("stopped");
        Ok(())
    }

    /// One queue, from start to stop.
    async fn serve(&self, served: &Served) -> anyhow::Result<()> {
        let mut loops = JoinSet::new();
        let Some(worker) = self.host.stopping.run_until_cancelled(self.start(served, &mut loops)).await else {
            return Ok(());
        };
        let worker = worker?;
        let wind_down = async {
            self.host.stopping.cancelled().await;
            if self.interrupting.run_until_cancelled(worker.drained()).await.is_none() {
                worker.interrupt(Interruption::Shutdown);
                worker.drained().await;
            }
        };
        tokio::select! {
            Some(ended) = loops.join_next() => {
                ended.context("a loop of the daemon crashed")??;
                bail!("a loop of the daemon ended");
            }
            () = wind_down => loops.shutdown().await,
        }
        // Failing to is harmless: the heartbeat lapses.
        let give_up_outbox = join_all(served.relay.get().map(|relay| relay.give_up()));
        _ = timeout(FAREWELL, join(served.queue.withdraw(&self.identity.id), give_up_outbox)).await;
        Ok(())
    }

    async fn start(&self, served: &Served, loops: &mut JoinSet<queue::Result<()>>) -> queue::Result<Arc<Worker>> {
        let queue = &served.queue;
        persist("migrate the queue", || migrate(queue)).await?;
        // Redis must know what this daemon wants kept before its first task finishes.
        let mut heart = heartbeat::Heart::new(queue, &self.identity, &self.config.retention, &self.host.plugins);
        heart.beat(&Presence::default()).await?;

        let now_ms = persist("read Redis's clock", || queue.now_ms()).await?;
        let worker = Worker::start(queue, now_ms, served.settings, &self.host, loops);
        loops.spawn(heart.run(worker.clone()));
        loops.spawn(cron::run(worker.clone()));
        loops.spawn(manifests::run(queue.clone(), self.host.plugins.clone(), self.known_manifests.clone()));
        loops.spawn(receipts::run(queue.on_own_connection(None), self.host.plugins.clone()));
        loops.spawn(sweeper::Sweeper::new(&worker.queue).run());
        loops.spawn(trimmer::Trimmer::new(&worker).run());
        if let Some(address) = &self.config.outbox {
            let names = self.queues().map(|queue| queue.name().to_owned()).collect();
            let relay = relay::Relay::new(&worker.queue, address, &self.identity.id, names, self.config.lease);
            loops.spawn(served.relay.get_or_init(|| relay.into()).clone().run());
        }
        tracing::info!(queue = queue.name(), redis = queue.server(), "serving");
        Ok(served.worker.get_or_init(|| worker).clone())
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.iter().map(|served| &served.queue)
    }

    pub fn plugins(&self) -> Arc<Plugins> {
        self.host.plugins.borrow().clone()
    }

    /// Why the daemon is not claiming as it should, if it is not. One that stands by for older daemons is ready, since
    /// a rolling upgrade stops those only once it is.
    pub fn unready(&self) -> Option<String> {
        let plugins = self.plugins();
        if self.host.stopping.is_cancelled() {
            return Some("stopping".into());
        } else if !plugins.first_scan_done {
            return Some("loading plugins".into());
        } else if let Some(executor) = plugins.never_served.first() {
            // Only since the start, or one bad new file would take every running daemon out of service at once.
            return Some(format!("the plugin {executor} does not load, and no earlier version serves: see the log"));
        }
        let is_stalled = |served: &&Served| served.worker.get().is_some_and(|worker| worker.stalled_for() > STALL);
        let stalled = self.queues.iter().find(is_stalled)?;
        Some(format!("the claim loop of the queue {} is stalled", stalled.queue.name()))
    }
}

/// Stands by for as long as daemons of an older release serve the queue.
async fn migrate(queue: &Queue) -> queue::Result<()> {
    let mut result = queue.migrate().await;
    if result == Err(Error::OlderFormat) {
        tracing::warn!(queue = queue.name(), "standing by until the daemons of the older release have stopped");
    }
    while result == Err(Error::OlderFormat) {
        tokio::time::sleep(STANDBY_POLL).await;
        result = queue.migrate().await;
    }
    result
}

async fn check(queue: &Queue, allow_eviction: bool) -> anyhow::Result<()> {
    let (server, at) = (queue.server_info().await?, queue.server());
    ensure!(!server.is_too_old(), "Redis at {at} is version {}, and ondue needs 6.2 or newer", server.version);
    ensure!(
        allow_eviction || !server.may_evict_tasks(),
        "Redis at {at} may evict pending tasks (maxmemory-policy {}): set it to noeviction, or pass --allow-eviction",
        server.eviction_policy,
    );
    Ok(queue.check_keys().await?)
}
