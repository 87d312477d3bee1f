//! `doctor`'s checks of the outbox, and of the databases that plugins are granted.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{Findings, Level};
use crate::Stats;
use crate::cli::overview::backlog;
use crate::cli::print;
use crate::daemon::relay::STRANDED_AFTER_MS;
use crate::database::outbox::Outbox;
use crate::database::{Address, Connection, Database, Error, audit};
use crate::registry::Plugin;

const MOST_TABLES_NAMED: usize = 10;

/// What the relay has told Redis, which needs no access to the database.
pub(super) fn check_relay(stats: &Stats, findings: &mut Findings) {
    let Some(outbox) = &stats.outbox else { return };
    // These two are only warnings by themselves.
    let level = if stats.daemons == 0 || stats.intake_paused { Level::Warning } else { Level::Problem };
    let fact = format!("its outbox has {}", backlog(outbox.rows, outbox.lag_ms));
    match &outbox.waiting {
        Some(reason) => findings.add(level, format!("{fact}, and is not being relayed: {reason}")),
        None if outbox.lag_ms > STRANDED_AFTER_MS => {
            findings.add(Level::Warning, format!("{fact}: the relay is behind"))
        }
        None => findings.add(Level::Ok, format!("{fact}, relayed by {}", outbox.relay.as_deref().unwrap_or_default())),
    }
    for (queue, rows) in &outbox.stranded {
        findings.add(Level::Warning, format!("its outbox also has {}", stranded(*rows, queue)));
    }
}

fn stranded(rows: u64, queue: &str) -> String {
    format!(
        "{} for the queue {queue:?}, some over a minute old: serve that queue with --outbox, \
         or correct the column `queue`",
        print::count(rows, "row")
    )
}

/// `relayed` has the queues that have a relay now, each with the URL that it reads.
pub(super) async fn check_outbox(
    address: &Address,
    queues: &[String],
    relayed: &[(String, String)],
    findings: &mut Findings,
) {
    findings.about = "outbox".into();
    if let Err(error) = try_outbox(address, queues, relayed, findings).await {
        findings.add(Level::Problem, format!("{address} cannot be relayed: {error}"));
    }
}

/// A URL without its user.
fn place(url: &str) -> &str {
    url.rsplit('@').next().unwrap_or(url)
}

async fn try_outbox(
    address: &Address,
    queues: &[String],
    relayed: &[(String, String)],
    findings: &mut Findings,
) -> Result<(), Error> {
    let mut outbox = Outbox::open(address).await?;
    findings.add(Level::Ok, format!("{address} lets the relay read and delete rows"));
    for (table, engine) in audit::tables_without_transactions(&mut Connection::open(address).await?).await? {
        if table == "ondue_outbox" {
            let fact =
                format!("ondue_outbox is {engine}, so a row whose transaction rolls back is relayed all the same");
            findings.add(Level::Problem, format!("{fact}: change it to InnoDB"));
        }
    }
    let (default_queue, own) = (outbox.default_queue().await?, address.to_string());
    let elsewhere: Vec<_> = relayed.iter().filter(|(_, database)| place(database) != place(&own)).collect();
    for (queue, database) in &elsewhere {
        // Two URLs may lead to one database, but a relay would have left its default queue there.
        let (level, doubt) = match default_queue {
            Some(_) => (Level::Warning, "unless they are one database, "),
            None => (Level::Problem, ""),
        };
        let fact = format!("the queue {queue:?} is relayed from {database}, and not from {own}");
        findings.add(level, format!("{fact}: {doubt}give all of its daemons the same --outbox"));
    }
    match default_queue {
        Some(queue) if !queues.contains(&queue) => findings.add(
            Level::Warning,
            format!("rows that name no queue go to {queue:?}: if that is wrong, update the table ondue_outbox_default"),
        ),
        Some(queue) => findings.add(Level::Ok, format!("rows that name no queue go to {queue:?}")),
        None if !elsewhere.is_empty() => {}
        None => {
            findings.add(Level::Warning, "no daemon has relayed it yet: start one with `ondue run --outbox`".into())
        }
    }
    let mut by_queue = BTreeMap::<String, (u64, u64)>::new();
    for count in outbox.count().await? {
        let (rows, lag_ms) = by_queue.entry(count.queue).or_default();
        (*rows, *lag_ms) = (*rows + count.rows, count.oldest_ms.max(*lag_ms));
    }
    for (queue, (rows, lag_ms)) in by_queue {
        match lag_ms > STRANDED_AFTER_MS {
            true => findings.add(Level::Problem, stranded(rows, &queue)),
            false => findings.add(Level::Ok, format!("the queue {queue:?} has {}", backlog(rows, lag_ms))),
        }
    }
    Ok(())
}

/// Tries each role once, however many plugins share it.
pub(super) async fn check_grants(plugins: &[Plugin], findings: &mut Findings) {
    let mut roles: Vec<(&Database, Vec<&str>)> = Vec::new();
    for plugin in plugins {
        for database in plugin.policy.databases.iter() {
            let is_same = |other: &Database| other.address == database.address && other.read_only == database.read_only;
            match roles.iter_mut().find(|(other, _)| is_same(other)) {
                Some((_, executors)) => executors.push(&plugin.executor),
                None => roles.push((database, vec![&plugin.executor])),
            }
        }
    }
    let each = roles.into_iter().map(async |(database, executors)| {
        let about = format!("database {} of {}", database.name, print::brief(&executors.join(", "), 60));
        let mut findings = Findings { about, all: Vec::new() };
        if let Err(error) = try_grant(database, &mut findings).await {
            findings.add(Level::Problem, format!("{} cannot be used: {error}", database.address));
        }
        findings.all
    });
    findings.all.extend(join_all(each).await.into_iter().flatten());
}

async fn try_grant(database: &Database, findings: &mut Findings) -> Result<(), Error> {
    let mut connection = database.connect().await?;
    let access = if database.read_only { "for reading" } else { "and takes receipts" };
    findings.add(Level::Ok, format!("{} connects, {access}", database.address));

    let mut writes = BTreeMap::<String, Vec<String>>::new();
    for (table, privilege) in audit::outbox_writes(&mut connection).await? {
        writes.entry(table).or_default().push(privilege);
    }
    if writes.is_empty() {
        findings.add(Level::Ok, "its role cannot write the outbox".into());
    } else {
        let writes: Vec<_> =
            writes.iter().map(|(table, privileges)| format!("{table} ({})", privileges.join(", "))).collect();
        findings.add(
            Level::Warning,
            format!(
                "its role can write {}, so a guest could schedule or cancel any task, whatever allow_schedule says: \
                 give plugins a role of their own",
                writes.join(" and ")
            ),
        );
    }

    let tables =
        if database.read_only { Vec::new() } else { audit::tables_without_transactions(&mut connection).await? };
    if !tables.is_empty() {
        let named: Vec<_> =
            tables.iter().take(MOST_TABLES_NAMED).map(|(table, engine)| format!("{table} ({engine})")).collect();
        let more = if tables.len() > named.len() {
            format!(" and {} more", tables.len() - named.len())
        } else {
            String::new()
        };
        findings.add(
            Level::Problem,
            format!(
                "{}{more} cannot roll back, so an attempt that fails would leave its changes there: \
                 use InnoDB, or take this role's privileges on them away",
                named.join(", ")
            ),
        );
    }
    Ok(())
}
