//! `ondue run`: from settings to a running daemon, with its threads, logs and signals.

use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::settings::{DaemonSettings, Directories, File, OutboxSetting, Target};
use super::{Exit, Outcome, logging};
use crate::daemon::{Config, Daemon};
use crate::queue::daemons::Retention;
use crate::sandbox::descriptors;
use crate::worker::trace;
use crate::{Options, Queue};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub directories: Directories,
    #[command(flatten)]
    pub daemon: DaemonSettings,
    #[command(flatten)]
    pub outbox: OutboxSetting,
}

pub fn run(mut run: Run) -> Outcome {
    let file = File::find()?;
    run.daemon = run.daemon.or(&file)?;
    logging::start(&run.daemon)?;
    // Under `nohup`, or from a log rotator, a hang-up does not mean stop.
    serve(&run, &file, false)
}

/// `run.daemon` is complete, and logging has started.
pub fn serve(run: &Run, file: &File, stop_at_hangup: bool) -> Outcome {
    let config = config(run, file)?;
    let token =
        || run.daemon.token.as_ref().context("--listen needs a token: set ONDUE_TOKEN, say to `openssl rand -hex 24`");
    let listen = run.daemon.listen.as_ref().map(|address| token().map(|token| (address, token))).transpose()?;
    let tracer = trace::start()?;
    let outcome = super::block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut hangup = signal(SignalKind::hangup())?;
        // A renewal that meets a dead connection must find that out, and try again, well within the lease.
        let timeout = (config.lease / 4).clamp(Duration::from_secs(1), Duration::from_secs(5));
        let mut queues: Vec<(Queue, _)> = Vec::new();
        for name in run.target.names(file) {
            let options = Options { timeout, ..run.target.options(file, &name) };
            let queue = match queues.first() {
                Some((first, _)) => first.connect_beside(&name, options).await?,
                None => Queue::connect_with(run.target.url(file), &name, options).await?,
            };
            queues.push((queue, run.daemon.markers(file, &name)));
        }
        let daemon = Daemon::new(config, &queues).await?;
        if let Some((address, token)) = listen {
            crate::api::start(
                address,
                token,
                daemon.clone(),
                &queues.into_iter().map(|(queue, _)| queue).collect::<Vec<_>>(),
            )?;
        }
        let signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
                _ = hangup.recv(), if stop_at_hangup => {}
            }
        };
        daemon.run(signalled).await.map(|()| Exit::Success)
    });
    if let Some(Err(error)) = tracer.map(|tracer| tracer.shutdown_with_timeout(Duration::from_secs(1))) {
        tracing::warn!("the last spans were not sent: {error}");
    }
    outcome
}

fn config(run: &Run, file: &File) -> anyhow::Result<Config> {
    let settings = &run.daemon;
    let seconds = |setting: Option<crate::text_file::Parsed<Duration>>, default| {
        setting.map_or(Duration::from_secs(default), |it| it.0)
    };
    Ok(Config {
        plugins: run.directories.plugins(file),
        cache_dir: run.directories.cache(file),
        lease: seconds(settings.lease, 15),
        scan_interval: seconds(settings.scan_interval, 2),
        shutdown_timeout: seconds(settings.shutdown_timeout, 25),
        retention: Retention::new(
            settings.keep_done.unwrap_or(Retention::DEFAULT_TASKS),
            seconds(settings.remember_ids, 3600),
        ),
        slots: slots(settings.slots.map(|slots| slots.get().into())),
        memory_budget: settings.memory_budget.map_or_else(default_memory_budget, |budget| Ok(budget.0.0))? as usize,
        allow_eviction: settings.allow_eviction.unwrap_or(false),
        outbox: run.outbox.address(file)?,
    })
}

/// An attempt may need a connection. With no more slots than connections, executors share those as they share slots, and
/// a task that would have to wait for one is left for another daemon to claim.
fn slots(asked: Option<usize>) -> usize {
    let most = descriptors::for_guests();
    if asked.is_some_and(|asked| asked > most) {
        tracing::warn!("--slots is lowered to {most}, which is half of the limit on open files: raise that limit");
    }
    asked.unwrap_or(2048).min(most)
}

fn default_memory_budget() -> anyhow::Result<u64> {
    let mut system = sysinfo::System::new().context("cannot tell how much memory there is, so give --memory-budget")?;
    system.refresh_memory();
    let me = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(
        sysinfo::ProcessesToUpdate::Some(&[me]),
        false,
        sysinfo::ProcessRefreshKind::nothing(),
    );
    let cgroup = system.process(me).and_then(sysinfo::Process::cgroup_limits).map(|limits| limits.total_memory);
    // Under `ulimit -v`, stacks and room to grow take about as much address space as the guests' own memory.
    let address_space = rustix::process::getrlimit(rustix::process::Resource::As).current.map(|bytes| bytes / 4);
    Ok([cgroup, address_space].into_iter().flatten().fold(system.total_memory(), u64::min) / 2)
}
