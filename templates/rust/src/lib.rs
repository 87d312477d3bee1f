use ondue_sdk::{Result, Task};

#[derive(serde::Deserialize)]
struct Greeting {
    name: String,
}

#[ondue_sdk::executor]
fn greet(task: Task<Greeting>) -> Result<String> {
    log::info!("greeting {} on attempt {}", task.param.name, task.attempt());
    Ok(format!("Hello, {}!", task.param.name))
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    #[test]
    fn it_greets_by_name() {
        assert_eq!(Daemon::default().run(super::greet, r#"{"name": "world"}"#).unwrap(), "Hello, world!");
    }
}
