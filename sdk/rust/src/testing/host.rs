//! The WIT's imports, answered by the [`Daemon`] that is running on this thread.

use std::cell::RefCell;

use super::Daemon;

thread_local! {
    pub(super) static DAEMON: RefCell<Option<Daemon>> = const { RefCell::new(None) };
}

fn with<T>(ask: impl FnOnce(&mut Daemon) -> T) -> T {
    DAEMON.with_borrow_mut(|daemon| {
        ask(daemon.as_mut().expect("outside Wasm, call an executor through `testing::Daemon::run`"))
    })
}

pub mod task {
    use super::with;

    macro_rules! fields {
        ($($name:ident: $kind:ty),*) => {
            $(pub fn $name() -> $kind { with(|daemon| daemon.$name.to_owned()) })*
        };
    }
    fields!(id: String, queue: String, executor: String, group: Option<String>, attempt: u32, max_attempts: u32);
    fields!(idempotency_key: String, message: Option<String>);

    pub fn first_due_ms() -> u64 {
        epoch_ms(with(|daemon| daemon.first_due))
    }

    pub fn deadline_ms() -> u64 {
        epoch_ms(with(|daemon| daemon.deadline))
    }

    fn epoch_ms(time: std::time::SystemTime) -> u64 {
        crate::millis(time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default())
    }
}

pub mod log {
    use crate::__private::bindings::ondue::executor::log::Level;

    /// The logger is the whole process's, so other tests' lines come here too.
    pub fn write(_: Level, message: &str) {
        super::DAEMON.with_borrow_mut(|daemon| daemon.iter_mut().for_each(|daemon| daemon.logs.push(message.into())));
    }
}

pub mod config {
    use super::with;

    pub fn get(name: &str) -> Option<String> {
        with(|daemon| daemon.config.get(name).cloned())
    }

    pub fn secret(name: &str) -> Option<String> {
        with(|daemon| daemon.secrets.get(name).cloned())
    }

    pub fn has_secret(name: &str) -> bool {
        with(|daemon| daemon.secrets.keys().any(|known| known == name || known.starts_with(&format!("{name}/"))))
    }
}

pub mod state {
    use super::with;

    pub fn get(key: &str) -> Result<Option<String>, String> {
        Ok(with(|daemon| daemon.state.get(key).cloned()))
    }

    pub fn set(key: &str, value: &str, _ttl_ms: Option<u64>) -> Result<(), String> {
        with(|daemon| daemon.state.insert(key.into(), value.into()));
        Ok(())
    }

    pub fn delete(key: &str) -> Result<(), String> {
        with(|daemon| daemon.state.remove(key));
        Ok(())
    }

    pub fn increment(key: &str, by: i64) -> Result<(), String> {
        let sum =
            get(key)?.map_or(Some(0), |value| value.parse::<i64>().ok()).and_then(|number| number.checked_add(by));
        set(key, &sum.ok_or(format!("the state key {key:?} is not an integer, or would overflow"))?.to_string(), None)
    }
}

pub mod follow_ups {
    use std::time::{Duration, UNIX_EPOCH};

    use super::with;
    use crate::__private::bindings::ondue::executor::follow_ups as wit;
    use crate::follow_ups::{Due, FollowUp};

    pub fn schedule(task: &wit::FollowUp) -> Result<(), String> {
        let wit::FollowUp { executor, param, due, id, group, expires_ms } = task.clone();
        let due = match due {
            wit::Due::InMs(ms) => Due::In(Duration::from_millis(ms)),
            wit::Due::AtMs(ms) => Due::At(UNIX_EPOCH + Duration::from_millis(ms)),
        };
        with(|daemon| {
            daemon.scheduled.push(FollowUp {
                executor,
                param,
                due,
                id,
                group,
                expires: expires_ms.map(Duration::from_millis),
            })
        });
        Ok(())
    }

    pub fn cancel(id: &str) -> Result<(), String> {
        with(|daemon| daemon.cancelled.push(id.into()));
        Ok(())
    }
}

pub mod streams {
    pub fn publish(name: &str, fields: &[(String, String)]) -> Result<(), String> {
        super::with(|daemon| daemon.published.push((name.into(), fields.iter().cloned().collect())));
        Ok(())
    }
}

pub mod http {
    pub use self::send as send_for_status;
    use crate::http::{Error, Request, Response};

    pub fn send(request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Error> {
        super::with(|daemon| {
            daemon.requests.push(request);
            daemon.replies.pop_front().unwrap_or_else(|| Err(Error::Network("the test has no reply left".into())))
        })
    }
}

pub mod sql {
    use super::with;
    use crate::__private::bindings::ondue::executor::sql as wit;
    use crate::sql::{Database, Error, Rows, Value};
    use crate::testing::Statement;

    pub fn databases() -> Vec<Database> {
        with(|daemon| daemon.databases.clone())
    }

    pub fn execute(database: &str, text: &str, parameters: &[Value]) -> Result<Rows, wit::Error> {
        let statement = Statement { database: database.into(), text: text.into(), parameters: parameters.into() };
        with(|daemon| daemon.execute(statement)).map_err(|Error { sqlstate, message, number, constraint }| wit::Error {
            sqlstate,
            message,
            number,
            constraint,
        })
    }
}
