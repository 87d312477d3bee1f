//! Wiring a daemon together, and the order in which it stops.

mod cron;
mod heartbeat;
mod upkeep;
mod watcher;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::clock::Cue;
use crate::queue::markers::Mode;
use crate::queue::upkeep::Keep;
use crate::queue::{self, Queue};
use crate::registry::{self, Plugins};
use crate::sandbox::Sandbox;
use crate::sandbox::budget::Budget;
use crate::task::attempt::Interruption;
use crate::worker::runner::Runners;
use crate::worker::{self, Worker};

/// How long the last words to Redis may take. With the default 25 s it stays within Kubernetes's 30.
const FAREWELL: Duration = Duration::from_secs(3);
/// A claim loop that has had no answer for this long is not ready.
const STALL: Duration = Duration::from_secs(5);

pub struct Config {
    pub plugins: PathBuf,
    pub lease: Duration,
    pub keep: Keep,
    pub slots: usize,
    pub memory_budget: usize,
    pub cache_dir: Option<PathBuf>,
    pub scan_interval: Duration,
    pub shutdown_timeout: Duration,
    pub allow_eviction: bool,
}

pub struct Daemon {
    config: Config,
    pub plugins: watch::Receiver<Arc<Plugins>>,
    queues: Vec<Arc<Served>>,
    runners: Arc<Runners>,
    stopping: CancellationToken,
}

/// One queue and what its loops share.
struct Served {
    worker: Arc<Worker>,
    intake: Cue,
    cron: Cue,
    began: Instant,
    /// Milliseconds from `began` to the last glance.
    glanced_ms: AtomicU64,
}

impl Daemon {
    /// Guests have threads of their own, so however busy they are, the caller's runtime keeps leases and intake going.
    pub async fn new(config: Config, queues: &[(Queue, Mode)]) -> anyhow::Result<Arc<Self>> {
        for (queue, _) in queues {
            check(queue, config.allow_eviction).await?;
        }
        let sandbox = Arc::new(Sandbox::new(config.slots, config.cache_dir.as_deref())?);
        let plugins = registry::watch(config.plugins.clone(), config.scan_interval, sandbox.clone())?;
        let runners = Runners::new(sandbox, Budget::new(config.slots, config.memory_budget))?;
        let mut served = Vec::new();
        for (queue, markers) in queues {
            let settings =
                worker::Settings { lease: config.lease, keep: config.keep, markers: *markers, queues: queues.len() };
            let worker = Worker::new(
                queue.on_own_connection(None),
                queue.now_ms().await?,
                settings,
                runners.clone(),
                plugins.clone(),
            );
            served.push(Arc::new(Served {
                worker,
                intake: Cue::default(),
                cron: Cue::default(),
                began: Instant::now(),
                glanced_ms: 0.into(),
            }));
        }
        Ok(Arc::new(Self { config, plugins, queues: served, runners, stopping: CancellationToken::new() }))
    }

    /// Serves until `signal` ends. If it ends a second time, running attempts get no more time.
    pub async fn run(&self, mut signal: impl AsyncFnMut()) -> anyhow::Result<()> {
        let (mut sources, mut claimers, mut rest) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
        let identity = Arc::new(heartbeat::Identity::new());
        for served in &self.queues {
            self.spawn_loops(served, &identity, [&mut sources, &mut claimers, &mut rest]);
            tracing::info!(queue = served.worker.queue.name(), redis = served.worker.queue.server(), "serving");
        }
        let failure = tokio::select! {
            () = signal() => None,
            ended = sources.join_next() => ended,
            ended = claimers.join_next() => ended,
            ended = rest.join_next() => ended,
        };
        if let Some(failure) = failure {
            failure.context("a loop of the daemon crashed")??;
            bail!("a loop of the daemon ended");
        }

        tracing::info!("stopping: running attempts have {:?} to finish", self.config.shutdown_timeout);
        self.stopping.cancel();
        self.runners.close();
        sources.shutdown().await;
        let mut drained = async || {
            while claimers.join_next().await.is_some() {}
            join_all(self.queues.iter().map(|served| served.worker.drained())).await;
        };
        tokio::select! {
            _ = timeout(self.config.shutdown_timeout, drained()) => {}
            () = signal() => {}
        }
        self.queues.iter().for_each(|served| served.worker.stop_all(Interruption::Shutdown));
        let farewell = async {
            drained().await;
            rest.shutdown().await;
            join_all(self.queues.iter().map(|served| identity.withdraw(&served.worker.queue))).await;
        };
        if timeout(FAREWELL, farewell).await.is_err() {
            tracing::warn!("Redis did not answer, so any task still held comes back when its lease runs out");
        }
        tracing::info!("stopped");
        Ok(())
    }

    /// `sources` can be dropped at any moment, `claimers` end by themselves, and `rest` must go on until the last
    /// task is settled.
    fn spawn_loops(
        &self,
        served: &Arc<Served>,
        identity: &Arc<heartbeat::Identity>,
        sets: [&mut JoinSet<queue::Result<()>>; 3],
    ) {
        let [sources, claimers, rest] = sets;
        let (it, stopping) = (served.clone(), self.stopping.clone());
        claimers.spawn(async move { it.worker.claim_until(&stopping).await });
        let (it, stopping) = (served.clone(), self.stopping.clone());
        claimers.spawn(async move { it.worker.take_in_until(&it.intake, &stopping).await });
        sources.spawn(cron::run(served.clone()));
        sources.spawn(upkeep::run(served.clone(), self.config.keep));
        let it = served.clone();
        rest.spawn(async move { it.worker.settle_forever().await });
        let it = served.clone();
        rest.spawn(async move { it.worker.keep_leases().await });
        rest.spawn(watcher::run(served.clone(), self.plugins.clone()));
        rest.spawn(identity.clone().beat(served.worker.queue.clone(), self.plugins.clone()));
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.iter().map(|served| &served.worker.queue)
    }

    /// Why the daemon is not claiming as it should, if it is not.
    pub fn unready(&self) -> Option<String> {
        if self.stopping.is_cancelled() {
            return Some("stopping".into());
        } else if !self.plugins.borrow().first_scan_done {
            return Some("loading plugins".into());
        }
        let stalled = self.queues.iter().find(|served| {
            let blind_for =
                served.began.elapsed().saturating_sub(Duration::from_millis(served.glanced_ms.load(Relaxed)));
            blind_for.max(served.worker.stalled_for()) > STALL
        });
        stalled.map(|served| format!("the claim loop of the queue {} is stalled", served.worker.queue.name()))
    }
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
