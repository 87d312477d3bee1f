//! A daemon with its HTTP API on.

use std::process::Command;

use serde_json::Value;

use crate::process::free_port;
use crate::{Daemon, World, http_client, until};

pub const TOKEN: &str = "a-token-for-tests-only";

pub struct Api {
    pub daemon: Daemon,
    pub port: u16,
    pub client: reqwest::blocking::Client,
}

impl Api {
    /// `command` is an `ondue run`.
    pub fn start(world: &World, command: &mut Command) -> Self {
        let port = free_port();
        let daemon =
            world.daemon_from(command.args(["--listen", &format!("127.0.0.1:{port}")]).env("ONDUE_TOKEN", TOKEN));
        let api = Self { daemon, port, client: http_client() };
        until("the daemon to be ready", || api.is_ready());
        api
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn is_ready(&self) -> bool {
        self.client.get(self.url("/readyz")).send().is_ok_and(|response| response.status() == 200)
    }

    /// Checks the status, and that an error is a problem document.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str, status: u16) -> Value {
        let response = self
            .client
            .request(method.parse().unwrap(), self.url(path))
            .bearer_auth(TOKEN)
            .body(body.to_owned())
            .send()
            .unwrap();
        let is_problem = response.headers().get("content-type").is_some_and(|kind| kind == "application/problem+json");
        let (actual, text) = (response.status().as_u16(), response.text().unwrap());
        assert_eq!((actual, is_problem), (status, status >= 400), "{text}");
        if text.is_empty() { Value::Null } else { serde_json::from_str(&text).unwrap() }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, "", 200)
    }
}
