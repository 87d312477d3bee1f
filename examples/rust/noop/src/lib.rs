//! Parses its `param` and returns nothing: the benchmark's load.

use ondue_sdk::{Result, Task};

#[ondue_sdk::executor]
fn noop(task: Task<serde_json::Value>) -> Result<()> {
    std::hint::black_box(task.param);
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_json_is_done() {
        assert_eq!(ondue_sdk::testing::Daemon::default().run(super::noop, r#"[1, {"a": null}]"#), Ok(()));
    }
}
