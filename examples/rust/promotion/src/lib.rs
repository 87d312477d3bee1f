//! Starts a promotion and schedules its own end.
//!
//! Each step is a message `{promotion, event}` on the stream that config `stream` names (default `promotions`),
//! which the shop consumes. The start's message and the end's task commit together, so no promotion starts without
//! an end. Starting it again moves that end.
//!
//! Param: `{"promotion": "spring", "ends_at_ms": 1803909600000}`.

use std::time::{Duration, SystemTime};

use ondue_sdk::follow_ups::FollowUp;
use ondue_sdk::{Error, Result, Task, config, state, streams};

#[derive(serde::Deserialize, serde::Serialize)]
struct Param {
    promotion: String,
    ends_at_ms: u64,
    /// Set on the task that this executor schedules.
    #[serde(default)]
    end: bool,
}

#[ondue_sdk::executor(config = ["stream"])]
fn promotion(task: Task<Param>) -> Result<()> {
    let Param { promotion, ends_at_ms, end } = &task.param;
    let stream = config::get("stream").unwrap_or("promotions".into());
    let key = format!("running:{promotion}");
    if *end {
        // An end that a later start has overtaken must not stop that run.
        if state::get(&key)? == Some(ends_at_ms.to_string()) {
            state::delete(&key)?;
            streams::publish(&stream, &[("promotion", promotion), ("event", "ended")])?;
        }
        return Ok(());
    }

    let ends_at = SystemTime::UNIX_EPOCH + Duration::from_millis(*ends_at_ms);
    if ends_at <= SystemTime::now() {
        return Err(Error::fail(format!("ends_at_ms {ends_at_ms} has passed, so the promotion was not started")));
    }
    log::info!("starting {promotion}");
    state::set(&key, &ends_at_ms.to_string())?;
    streams::publish(&stream, &[("promotion", promotion), ("event", "started")])?;
    let ending = Param { promotion: promotion.clone(), ends_at_ms: *ends_at_ms, end: true };
    Ok(FollowUp::new(task.executor(), &ending)?.id(format!("promotion:{promotion}:end")).at(ends_at).schedule()?)
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    #[test]
    fn only_the_latest_start_ends_the_promotion() {
        let mut daemon = Daemon::default();
        daemon.run(super::promotion, r#"{"promotion": "spring", "ends_at_ms": 90000000000000}"#).unwrap();
        daemon.run(super::promotion, r#"{"promotion": "spring", "ends_at_ms": 95000000000000}"#).unwrap();
        for (ending, events) in daemon.scheduled.clone().iter().zip([2, 3]) {
            daemon.run(super::promotion, &ending.param).unwrap();
            assert_eq!(daemon.published.len(), events);
        }
        assert_eq!(daemon.published[2].1["event"], "ended");
        assert!(daemon.state.is_empty());
    }
}
