//! Logs its `param` and returns it.

use ondue_sdk::{Result, Task};
use serde_json::value::RawValue;

#[ondue_sdk::executor]
fn echo(task: Task<Box<RawValue>>) -> Result<Box<RawValue>> {
    log::info!("{}", task.param);
    Ok(task.param)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_param_comes_back_as_written() {
        let param = r#"{"id": 1893456789012345679, "price": 1.50}"#;
        let mut daemon = ondue_sdk::testing::Daemon::default();
        assert_eq!(daemon.run(super::echo, param).unwrap().get(), param);
        assert_eq!(daemon.logs, [param]);
    }
}
