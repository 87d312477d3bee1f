//! Hands the task to a Redis stream's consumers, exactly once.
//!
//! Config: `stream`; `body = "message"` adds the producer's whole message as the field `message`.

use ondue_sdk::{Result, Task, config, streams};
use serde_json::value::RawValue;

#[ondue_sdk::executor(config = ["stream", "body"])]
fn forward(task: Task<Box<RawValue>>) -> Result<()> {
    let (id, executor) = (task.id(), task.executor());
    let message = match config::get("body").as_deref() {
        None | Some("param") => None,
        Some("message") => task.message(),
        Some(other) => return Err(config::mistake(format!("config body is {other:?}, not \"param\" or \"message\""))),
    };
    let mut fields = vec![("id", id.as_str()), ("executor", executor.as_str()), ("param", task.param.get())];
    fields.extend(message.as_deref().map(|message| ("message", message)));
    Ok(streams::publish(&config::require("stream").map_err(config::mistake)?, &fields)?)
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
