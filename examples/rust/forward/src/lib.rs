//! Hands the task to a Redis stream's consumers, exactly once.
//!
//! Config: `stream`; `body = "message"` adds the producer's whole message as the field `message`.

use ondue_sdk::{Error, Result, Task, config, streams};
use serde_json::value::RawValue;

#[ondue_sdk::executor(config = ["stream", "body"], check = settings)]
fn forward(task: Task<Box<RawValue>>) -> Result<()> {
    let (stream, with_message) = settings()?;
    let (id, executor, message) = (task.id(), task.executor(), with_message.then(|| task.message()).flatten());
    let mut fields = vec![("id", id.as_str()), ("executor", executor.as_str()), ("param", task.param.get())];
    fields.extend(message.as_deref().map(|message| ("message", message)));
    Ok(streams::publish(&stream, &fields)?)
}

/// The stream, and whether the message goes along.
fn settings() -> Result<(String, bool)> {
    let with_message = match config::get("body").as_deref() {
        None | Some("param") => false,
        Some("message") => true,
        Some(other) => return Err(Error::retry(format!("config body is {other:?}, not \"param\" or \"message\""))),
    };
    Ok((config::require("stream")?, with_message))
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    #[test]
    fn the_task_goes_to_the_configured_stream() {
        let mut daemon = Daemon::default().config("stream", "orders");
        daemon.run(super::forward, "[1]").unwrap();
        let (stream, fields) = &daemon.published[0];
        assert_eq!(
            [stream, &fields["id"], &fields["executor"], &fields["param"]],
            ["orders", "test-task", "test", "[1]"]
        );
    }
}
