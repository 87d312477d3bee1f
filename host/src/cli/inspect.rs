//! `ondue show`, `list` and `export`.

use super::filter::FilterFlags;
use super::print::{self, Format};
use super::settings::Target;
use super::{Exit, Outcome};
use crate::queue::BATCH_TASKS;
use crate::queue::markers::{Markers, Mode};
use crate::task::text::printable;
use crate::task::time::local_zone;
use crate::{Cursor, Failure, Filter, State, Task};

#[derive(clap::Args)]
pub struct Show {
    id: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

pub fn unknown_id(id: &str) -> String {
    format!("unknown id: no task is {}. {}", printable(id), crate::Change::WHY_UNKNOWN)
}

impl Show {
    pub async fn run(self) -> Outcome {
        let queue = self.target.connect().await?;
        let Some(task) = queue.show(&self.id).await? else {
            print::note(unknown_id(&self.id));
            return Ok(Exit::UnknownId);
        };
        if self.format.json {
            print::json(&task)?
        } else {
            describe(&task, queue.now_ms().await?)?
        }
        Ok(Exit::Success)
    }
}

fn describe(task: &Task, now_ms: u64) -> anyhow::Result<()> {
    let zone = local_zone();
    let moment = |ms| print::moment(ms, now_ms, &zone);
    if let Some(finished_ms) = task.finished_ms.filter(|_| task.details_dropped) {
        let state = format!("{} (its details were dropped from the history; its id is still taken)", task.state);
        let facts = [("id", task.id.clone()), ("state", state), ("finished", moment(finished_ms))];
        return print::table(None, facts.map(|(name, value)| [name.to_owned(), value]));
    }
    let json = |json: &serde_json::value::RawValue| print::brief(&print::one_line_json(json.get()), 2000);
    let state = match task.waiting {
        Some(waiting) => format!("{} (waiting: {})", task.state, waiting.as_str()),
        None if task.committing => format!("{} (committing its SQL)", task.state),
        None if task.cancelling => format!("{} (being cancelled)", task.state),
        None if task.replacement_waits => format!("{} (a replacement waits)", task.state),
        None => task.state.to_string(),
    };
    let facts = [
        ("id", Some(task.id.clone())),
        ("executor", Some(task.executor.clone())),
        ("state", Some(state)),
        ("error", task.error.clone()),
        ("group", task.group.clone()),
        ("param", Some(json(&task.param))),
        ("result", task.result.as_deref().map(json)),
        ("due", Some(moment(task.due_ms))),
        ("expires", task.expires_ms.filter(|_| task.started_ms.is_none()).map(moment)),
        ("started", task.started_ms.map(moment)),
        ("finished", task.finished_ms.map(moment)),
        ("attempts", Some(task.attempts.to_string())),
        ("lost leases", (task.lost_leases > 0).then(|| task.lost_leases.to_string())),
        ("digest", task.digest.clone()),
        ("member", task.member.as_ref().map(|member| print::brief(&String::from_utf8_lossy(&member.bytes), 2000))),
    ];
    print::table(None, facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))?;
    for (index, failure) in task.failures.iter().enumerate() {
        let is_alike = |other: &Failure| {
            (&other.error, &other.logs, &other.digest) == (&failure.error, &failure.logs, &failure.digest)
        };
        if task.failures[index + 1..].iter().any(is_alike) {
            continue;
        }
        let (attempt, at, digest) = (failure.attempt, moment(failure.at_ms), print::short_digest(&failure.digest));
        let count = task.failures.iter().filter(|other| is_alike(other)).count().max(failure.count as usize);
        let repeats = if count > 1 { format!("; {count} attempts failed in this way") } else { String::new() };
        print::line(format_args!("\nattempt {attempt} failed at {at} on {digest}{repeats}"))?;
        failure.error.lines().try_for_each(|line| print::line(format_args!("  {}", printable(line))))?;
        failure.logs.iter().try_for_each(|line| print::line(format_args!("  | {}", printable(line))))?;
    }
    if task.failures_dropped > 0 {
        let attempts = print::count(task.failures_dropped.into(), "failed attempt");
        print::line(format_args!("\nRedis had no room for the details of {attempts}"))?;
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct List {
    /// The most tasks to print, or 0 for all
    #[arg(long, default_value_t = 100, value_name = "N")]
    limit: usize,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    target: Target,
}

impl List {
    pub async fn run(self) -> Outcome {
        let queue = self.target.connect().await?;
        queue.check_keys().await?;
        let now_ms = queue.now_ms().await?;
        let filter = self.filter.filter(now_ms)?;
        let limit = if self.limit == 0 { usize::MAX } else { self.limit };
        let (mut cursor, mut seen, mut rows) = (Some(Cursor::default()), 0, Vec::new());
        // One task past the limit tells whether there are more.
        while seen <= limit
            && let Some(from) = cursor
        {
            let page = queue.scan(&filter, from, (limit - seen).saturating_add(1)).await?;
            let shown = page.tasks.iter().take(limit - seen);
            if self.format.json {
                print::bytes(shown.map(print::json_line).collect::<String>().as_bytes())?;
            } else {
                rows.extend(shown.map(|task| row(task, now_ms)));
            }
            (cursor, seen) = (page.next, seen + page.tasks.len());
            if rows.len() > 4 * BATCH_TASKS {
                print::table(Some(HEADER), rows.drain(..))?;
            }
        }
        if !rows.is_empty() {
            print::table(Some(HEADER), rows)?;
        }
        match seen {
            0 => print::note("no tasks"),
            _ if seen > limit => {
                print::note(format_args!("there are more than these {limit}: raise --limit, or give 0 for all"))
            }
            _ => {}
        }
        Ok(Exit::Success)
    }
}

const HEADER: [&str; 7] = ["ID", "EXECUTOR", "STATE", "DUE", "", "TRIES", "PARAM OR ERROR"];

fn row(task: &Task, now_ms: u64) -> [String; 7] {
    let detail = print::brief(task.error.as_deref().unwrap_or(task.param.get()), 60).replace(['\n', '\r', '\t'], " ");
    let id = if task.id.is_empty() { "-" } else { &task.id };
    let (due, relative) = (print::local(task.due_ms), print::relative(task.due_ms, now_ms));
    [id.into(), task.executor.clone(), task.state.to_string(), due, relative, task.attempts.to_string(), detail]
}

#[derive(clap::Args)]
pub struct Export {
    /// Which tasks [default: scheduled,running]
    #[arg(long, value_delimiter = ',')]
    state: Vec<State>,
    /// Print commands for `redis-cli --pipe` that put the members back, with their markers
    #[arg(long, conflicts_with = "json")]
    resp: bool,
    /// Print JSON Lines of score and member, which is the default
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

impl Export {
    pub async fn run(self) -> Outcome {
        let queue = self.target.connect().await?;
        let states = if self.state.is_empty() { vec![State::Scheduled, State::Running] } else { self.state };
        let markers = Markers::new(&queue, Mode::Consume);
        let filter = Filter { states, ..Filter::default() };
        let (mut cursor, mut exported, mut without_member) = (Some(Cursor::default()), 0, 0);
        while let Some(from) = cursor {
            let page = queue.scan(&filter, from, BATCH_TASKS).await?;
            let mut output = Vec::new();
            for task in &page.tasks {
                match &task.member {
                    Some(member) if self.resp => output.extend(markers.commands_to_restore(task, member).await?),
                    Some(member) => output.extend(print::json_line(member).into_bytes()),
                    None => without_member += 1,
                }
                exported += u64::from(task.member.is_some());
            }
            print::bytes(&output)?;
            cursor = page.next;
        }
        print::note(format_args!("exported {}", print::count(exported, "member")));
        if without_member > 0 {
            let tasks = print::count(without_member, "task");
            print::note(format_args!(
                "warning: left out {tasks} that did not come from the sorted set: `ondue list --json` prints those"
            ));
        }
        Ok(Exit::Success)
    }
}
