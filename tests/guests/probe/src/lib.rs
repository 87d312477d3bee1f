//! The tests' executor. Its `param` is a list of steps, each `[name, arguments...]`, and its result is the list of
//! what they gave. The conformance executors in other languages take the same steps.

mod sql;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use ondue_sdk::follow_ups::{self, FollowUp};
use ondue_sdk::{Error, Result, Task, config, http, state, streams};
use serde_json::{Value, json};

static RUNS: AtomicU32 = AtomicU32::new(0);

#[ondue_sdk::executor]
fn probe(task: Task<Vec<Vec<Value>>>) -> Result<Vec<Value>> {
    RUNS.fetch_add(1, Relaxed);
    let mut results = Vec::new();
    for step in &task.param {
        results.extend(take(&task, step)?);
    }
    Ok(results)
}

fn epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn take<P>(task: &Task<P>, step: &[Value]) -> Result<Option<Value>> {
    let optional = |at: usize| step.get(at).and_then(Value::as_str).map(|text| text.replace("$id", &task.id()));
    let text = |at: usize| optional(at).unwrap_or_default();
    let number = |at: usize| step.get(at).and_then(Value::as_u64);
    let ms = |at: usize| number(at).map(Duration::from_millis);
    match step[0].as_str().unwrap_or_default() {
        "now_us" => return Ok(Some(json!(epoch(SystemTime::now()).as_micros() as u64))),
        "info" => {
            return Ok(Some(json!({
                "id": task.id(), "queue": task.queue(), "executor": task.executor(), "group": task.group(),
                "attempt": task.attempt(), "max_attempts": task.max_attempts(), "key": task.idempotency_key(),
                "first_due_ms": epoch(task.first_due()).as_millis() as u64,
                "deadline_ms": epoch(task.deadline()).as_millis() as u64, "message": task.message(),
            })));
        }
        "value" => return Ok(Some(step[1].clone())),
        "runs" => return Ok(Some(json!(RUNS.load(Relaxed)))),
        "random" => {
            return Ok(Some(json!(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0).to_string())));
        }
        "config" => return Ok(Some(json!(config::get(&text(1))))),
        "has_secret" => return Ok(Some(json!(config::has_secret(&text(1))))),
        "secret_length" => return Ok(Some(json!(config::secret(&text(1)).map(|secret| secret.len())))),
        "get" => return Ok(Some(json!(state::get(&text(1))?))),
        "http" => {
            let response = http::send(http::Request::builder().method(text(1).as_str()).uri(text(2)).body(text(3))?)?;
            let body = String::from_utf8_lossy(&response.body()[..response.body().len().min(200)]);
            return Ok(Some(json!([response.status().as_u16(), body])));
        }
        "sql" => return Ok(Some(sql::rows(sql::query(step, &task.id())?.execute()?))),
        "try_sql" => return Ok(Some(sql::query(step, &task.id())?.execute().map_or_else(sql::error, sql::rows))),
        "sql_typed" => return Ok(Some(sql::typed(sql::query(step, &task.id())?)?)),
        "savepoint" => return Ok(Some(sql::savepoint(&step[1..], |step| take(task, step)))),
        "before_attempt" if u64::from(task.attempt()) < number(1).unwrap_or(0) => return take(task, &step[2..]),
        "before_ms" if epoch(SystemTime::now()) < ms(1).unwrap_or_default() => return take(task, &step[2..]),
        "after_ms" if epoch(SystemTime::now()) > ms(1).unwrap_or_default() => return take(task, &step[2..]),
        "before_attempt" | "before_ms" | "after_ms" => {}

        "retry" => return Err(Error::Retry { reason: text(1), after: ms(2) }),
        "snooze" => return Err(Error::snooze(ms(1).unwrap_or_default())),
        "fail" => return Err(Error::fail(text(1))),
        "throw" => return Err(std::io::Error::other(text(1)).into()),
        "log" => log::info!("{}", text(1)),
        "print" => (0..number(2).unwrap_or(1)).for_each(|_| println!("{}", text(1))),
        "sleep" => std::thread::sleep(ms(1).unwrap_or_default()),

        "set" => match ms(3) {
            Some(ttl) => state::set_for(&text(1), &text(2), ttl)?,
            None => state::set(&text(1), &text(2))?,
        },
        "delete" => state::delete(&text(1))?,
        "increment" => state::increment(&text(1), step[2].as_i64().unwrap_or(1))?,
        "read_and_add_one" => {
            let count: u64 = state::get(&text(1))?.map_or(Ok(0), |count| count.parse())?;
            std::thread::sleep(ms(2).unwrap_or_default());
            state::set(&text(1), &(count + 1).to_string())?;
        }
        "publish" => streams::publish(&text(1), &[("text", &text(2))])?,
        "schedule" => {
            let mut follow_up = FollowUp::new(text(1), &step[2])?.after(ms(3).unwrap_or_default());
            (follow_up.id, follow_up.group) = (optional(4), optional(5));
            follow_up.schedule()?;
        }
        "cancel" => follow_ups::cancel(&text(1))?,
        name => return misbehave(name, &text(1), number(1).unwrap_or(u64::MAX)),
    }
    Ok(None)
}

/// Steps that only the Rust executor has.
fn misbehave(name: &str, text: &str, number: u64) -> Result<Option<Value>> {
    match name {
        "panic" => panic!("{text}"),
        "spin" => {
            let began = Instant::now();
            while began.elapsed() < Duration::from_millis(number) {
                (0..100_000).for_each(|i| _ = std::hint::black_box(i));
            }
        }
        "work" => (0..number).for_each(|i| _ = std::hint::black_box(i)),
        "hold_mib" => (0..number).for_each(|_| std::mem::forget(std::hint::black_box(vec![1_u8; 1 << 20]))),
        "recurse" => return Ok(Some(json!(recurse(0)))),
        "result_bytes" => return Ok(Some(json!("x".repeat(number as usize)))),
        "log_bytes" => log::info!("{}", "x".repeat(number as usize)),
        "effects" => (0..number).try_for_each(|i| state::increment(&i.to_string(), 1))?,
        "touch" => _ = state::get(text)?,
        "effect_bytes" => state::set("large", &"x".repeat(number as usize))?,
        "leak_secret" => {
            let secret = config::secret(text).unwrap_or_default();
            log::info!("logged {secret} and {secret:?}");
            secret.chars().for_each(|c| eprint!("{c}"));
            return Err(Error::fail(format!("failed with {secret}")));
        }
        "connect" => return Ok(Some(json!(std::net::TcpStream::connect(text).is_ok()))),
        "read_file" => return Ok(Some(json!(std::fs::read(text).is_ok()))),
        "variables" => return Ok(Some(json!(std::env::vars().count()))),
        #[cfg(target_family = "wasm")]
        "handles" => (0..number).for_each(|_| std::mem::forget(wasip2::http::types::Fields::new())),
        #[cfg(target_family = "wasm")]
        "random_bytes" => _ = wasip2::random::random::get_random_bytes(number),
        _ => return Err(Error::fail(format!("no step is named {name}"))),
    }
    Ok(None)
}

fn recurse(depth: u64) -> u64 {
    let again: fn(u64) -> u64 = std::hint::black_box(recurse);
    again(depth + 1) ^ depth
}
