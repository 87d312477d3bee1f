//! `ondue doctor`: what is wrong with Redis, the queues, the plugins and the databases, and what to do about it.

mod databases;

use std::collections::BTreeSet;

use serde::Serialize;

use super::print::{self, Format};
use super::settings::{Directories, File, OutboxSetting, Target};
use super::{Exit, Outcome};
use crate::queue::markers::{Markers, Mode};
use crate::registry::{Plugin, lacks_manifest};
use crate::sandbox::Sandbox;
use crate::task::Key;
use crate::{Cursor, Filter, Queue, State, Stats, Waiting};

/// Members are decoded one by one, so only the soonest are looked at.
const MEMBERS_CHECKED: usize = 20_000;
const YEAR_MS: u64 = 365 * 86_400_000;

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    directories: Directories,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    outbox: OutboxSetting,
}

#[derive(Serialize, Clone, Copy, PartialEq, Debug)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    about: String,
    finding: String,
}

#[derive(Default)]
struct Findings {
    about: String,
    all: Vec<Finding>,
}

impl Findings {
    fn add(&mut self, level: Level, finding: String) {
        self.all.push(Finding { level, about: self.about.clone(), finding });
    }
}

impl Doctor {
    pub async fn run(self) -> Outcome {
        let (file, mut findings) = (File::find()?, Findings::default());
        let (mut with_manifests, outbox) = (BTreeSet::new(), self.outbox.address(&file)?);
        let mut relayed = Vec::new();
        for (name, queue) in self.target.connect_each(&file).await {
            findings.about = format!("queue {name}");
            let check = async {
                let queue = queue?;
                let live = check_queue(&queue, &mut findings).await?.outbox.filter(|outbox| outbox.relay.is_some());
                relayed.extend(live.map(|outbox| (queue.name().to_owned(), outbox.database)));
                queue.executors_with_manifests().await.map(|executors| with_manifests.extend(executors))
            };
            if let Err(error) = check.await {
                findings.add(Level::Problem, error.to_string());
            }
        }
        if let Some(address) = &outbox {
            databases::check_outbox(address, &self.target.names(&file), &relayed, &mut findings).await;
        }
        let plugins = self.check_plugin_files(&file, &with_manifests, &mut findings)?;
        databases::check_grants(&plugins, &mut findings).await;

        let has_problem = findings.all.iter().any(|finding| finding.level == Level::Problem);
        if self.format.json {
            findings.all.iter().try_for_each(print::json)?;
        } else {
            print::table(
                None,
                findings.all.into_iter().map(|it| [format!("{:?}", it.level).to_lowercase(), it.about, it.finding]),
            )?;
        }
        Ok(if has_problem { Exit::Failure } else { Exit::Success })
    }

    /// Returns those that load.
    fn check_plugin_files(
        &self,
        file: &File,
        with_manifests: &BTreeSet<String>,
        findings: &mut Findings,
    ) -> anyhow::Result<Vec<Plugin>> {
        let dir = self.directories.plugins(file);
        findings.about = dir.display().to_string();
        // A machine that only produces has none.
        let Ok(executors) = crate::registry::executors_in(&dir) else { return Ok(Vec::new()) };
        let sandbox = Sandbox::new(1, self.directories.cache(file).as_deref())?;
        let (mut plugins, mut errors) = (Vec::new(), Vec::new());
        for executor in &executors {
            match Plugin::load(&dir, executor, &sandbox) {
                Ok(plugin) if !plugin.has_manifest && with_manifests.contains(&**executor) => {
                    errors.push(lacks_manifest(&dir, executor));
                }
                Ok(plugin) => plugins.push(plugin),
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        findings.add(Level::Ok, format!("{} would load", print::count(plugins.len() as u64, "plugin")));
        errors.into_iter().for_each(|error| findings.add(Level::Problem, format!("would not load: {error}")));
        Ok(plugins)
    }
}

async fn check_queue(queue: &Queue, findings: &mut Findings) -> crate::Result<Stats> {
    // First, as it names a missing permission that would stop the other checks.
    check_writes(queue, findings).await?;
    check_server(queue, findings).await?;
    queue.check_keys().await?;
    let stats = queue.stats().await?;
    check_members(queue, &stats, findings).await?;

    let daemons = queue.daemons().await?;
    match daemons.len() as u64 {
        0 => findings.add(Level::Warning, "no daemon serves it: start one with `ondue run`".into()),
        live => findings.add(Level::Ok, format!("{} live", print::count(live, "daemon"))),
    }
    let plugins = daemons.iter().flat_map(|daemon| daemon.plugins.iter().map(move |plugin| (daemon, plugin)));
    for (daemon, error) in plugins.filter_map(|(daemon, plugin)| Some((daemon, plugin.error.as_ref()?))) {
        findings.add(Level::Problem, format!("a plugin does not load on {}: {error}", daemon.id));
    }
    let served = super::add::served_now_or_soon(&daemons);
    for (name, executor) in &stats.executors {
        let pending = executor.counts.scheduled + executor.counts.incoming;
        if pending > 0 && !daemons.is_empty() && !served.contains(name.as_str()) {
            let level = if executor.waiting == Some(Waiting::NoPlugin) { Level::Problem } else { Level::Warning };
            let nearest = print::nearest(name, served.iter().copied())
                .map(|other| format!(" (the nearest is {other})"))
                .unwrap_or_default();
            findings.add(
                level,
                format!("{name} has {} and no plugin: add {name}.wasm{nearest}", print::count(pending, "task")),
            );
        }
        if executor.paused {
            findings.add(Level::Warning, format!("{name} is paused: `ondue resume {name}`"));
        }
    }
    databases::check_relay(&stats, findings);
    if stats.intake_paused {
        findings.add(Level::Warning, "the intake is paused: `ondue resume --intake`".into());
    }
    if stats.counts.dead > 0 {
        findings.add(
            Level::Warning,
            format!("{}: see `ondue list --state dead`", print::count(stats.counts.dead, "dead task")),
        );
    }
    Ok(stats)
}

async fn check_server(queue: &Queue, findings: &mut Findings) -> crate::Result<()> {
    let server = queue.server_info().await?;
    let mut judge = |is_bad: bool, level, fact: String, remedy: &str| match is_bad {
        true => findings.add(level, format!("{fact}: {remedy}")),
        false => findings.add(Level::Ok, fact),
    };
    judge(
        server.is_too_old(),
        Level::Problem,
        format!("Redis {} at {}", server.version, queue.server()),
        "upgrade to 6.2 or newer",
    );
    let policy = format!("maxmemory-policy is {}", server.eviction_policy);
    judge(server.may_evict_tasks(), Level::Problem, policy, "it may evict pending tasks, so set it to noeviction");
    let used = format!("{} of memory is in use", bytesize::ByteSize(server.used_memory));
    judge(server.is_nearly_full(), Level::Problem, used, "adds fail at maxmemory, so raise it or delete dead tasks");
    let persistence = format!(
        "the append-only file is {}, with {}",
        if server.append_only { "on" } else { "off" },
        print::count(server.replicas.into(), "replica")
    );
    judge(
        !server.append_only,
        Level::Warning,
        persistence,
        "a restart loses the tasks since the last snapshot, so set appendonly yes",
    );

    let local_ms = || crate::task::time::local_ms() as i64;
    let (before, redis_ms, after) = (local_ms(), queue.now_ms().await? as i64, local_ms());
    let offset = redis_ms - redis_ms.clamp(before, after.max(before));
    let clock = format!("Redis's clock is {offset:+} ms from this machine's");
    judge(offset.abs() > 1000, Level::Warning, clock, "Redis's decides what is due, so check NTP on both");
    Ok(())
}

/// Tries what a daemon and a producer will do, since `INFO` does not tell whether Redis would let them.
async fn check_writes(queue: &Queue, findings: &mut Findings) -> crate::Result<()> {
    let refusals = queue.rehearse().await?;
    for (code, cause) in &refusals.others {
        let remedy = match code.as_str() {
            "READONLY" => "this is a replica, so name the primary, or its Sentinels, in --redis",
            "MISCONF" => "it cannot save to its disk, as its own log shows",
            "NOREPLICAS" => "bring a replica back, or lower min-replicas-to-write",
            "OOM" => "raise maxmemory, or delete dead tasks",
            _ => "ondue needs that command",
        };
        findings.add(Level::Problem, format!("Redis refuses: {remedy} ({cause})"));
    }
    if let Some(remedy) = refusals.missing_permissions() {
        findings.add(Level::Problem, remedy);
    }
    if !refusals.advised.is_empty() {
        findings.add(Level::Warning, format!("ondue works better if Redis allows {}", refusals.advised.join(" ")));
    }
    if refusals.missing.is_empty() && refusals.others.is_empty() {
        match queue.try_durability().await {
            Ok(()) => findings.add(Level::Ok, "Redis takes a write with the durability that is set".into()),
            Err(crate::Error::Unconfirmed(keeper)) => findings.add(
                Level::Problem,
                format!(
                    "{keeper} did not confirm a write, so every change will fail: mend that, or change --durability"
                ),
            ),
            Err(error) => findings.add(Level::Problem, error.to_string()),
        }
    }
    Ok(())
}

async fn check_members(queue: &Queue, stats: &Stats, findings: &mut Findings) -> crate::Result<()> {
    let (filter, mut cursor) = (Filter::default().state(State::Incoming), Some(Cursor::default()));
    let (mut seen, mut undecodable, mut first_error, mut misdated) = (0, 0, None, 0);
    let mut marker = None;
    while let Some(from) = cursor.filter(|_| seen < MEMBERS_CHECKED) {
        let page = queue.scan(&filter, from, MEMBERS_CHECKED - seen).await?;
        (cursor, seen) = (page.next, seen + page.tasks.len());
        for task in page.tasks {
            marker = marker.or_else(|| task.member?.decode().ok()?.marker);
            undecodable += u64::from(task.error.is_some());
            first_error = first_error.or(task.error);
            misdated += u64::from(
                task.due_ms <= crate::task::time::LAST_MS && task.due_ms.abs_diff(stats.now_ms) > 10 * YEAR_MS,
            );
        }
    }
    let members = |count| print::count(count, "member");
    match first_error {
        Some(error) => findings.add(
            Level::Problem,
            format!("{} cannot be decoded and will be dead when due; the first: {error}", members(undecodable)),
        ),
        None => findings.add(Level::Ok, format!("{seen} of {} decoded", members(stats.counts.incoming))),
    }
    queue.member_warnings().await?.into_iter().for_each(|warning| findings.add(Level::Warning, warning));
    if let Some(marker) = marker
        && let Err(error) = Markers::new(queue, Mode::Keep).check(&[(Key::random(), &marker)], stats.now_ms).await
    {
        findings
            .add(Level::Warning, format!("tasks with Lilishop's markers will wait, unless --markers is off: {error}"));
    }
    if stats.implausible_scores > 0 {
        let fact = format!("{} scored in micro- or nanoseconds will never fall due", members(stats.implausible_scores));
        findings.add(Level::Problem, format!("{fact}: ZADD them again in seconds or milliseconds"));
    }
    if misdated > 0 {
        findings.add(
            Level::Warning,
            format!("{} dated over ten years from now: a score is a time, not a delay", members(misdated)),
        );
    }
    if queue.has_only_jdk_key().await? {
        findings
            .add(Level::Problem, "producers write this name as the JDK serializes it: pass --key-encoding jdk".into());
    }
    Ok(())
}
