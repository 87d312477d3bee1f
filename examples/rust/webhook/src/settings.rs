//! The manifest's `[config]`, checked before anything is sent.

use ondue_sdk::http::{FinalStatuses, HeaderMap, Method, Uri};
use ondue_sdk::{Error, Result, config};

use crate::headers;

pub struct Settings {
    /// Without it, each task names its own.
    pub url: Option<Uri>,
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Body,
    pub final_statuses: FinalStatuses,
}

/// What is sent to the manifest's `url`.
#[derive(Clone, Copy)]
pub enum Body {
    Param,
    Message,
    Empty,
}

impl Settings {
    pub fn from_config() -> Result<Self> {
        let (url, method) = (config::url("url")?, method()?);
        let body = match (config::get("body").as_deref(), method == Method::GET) {
            (Some(_), true) => return Err(Error::retry("config body is set, but a GET has no body")),
            (Some("message"), _) | (None, true) if url.is_none() => {
                return Err(Error::retry("config url is not set, and a GET or body = \"message\" needs it"));
            }
            (None, true) => Body::Empty,
            (None | Some("param"), _) => Body::Param,
            (Some("message"), _) => Body::Message,
            (Some(other), _) => {
                return Err(Error::retry(format!("config body is {other:?}, not \"param\" or \"message\"")));
            }
        };
        let headers = headers::from_config(method != Method::GET)?;
        // Otherwise whoever can add a task could have the secret sent to a server of their own.
        if url.is_none() && headers.values().any(|value| value.is_sensitive()) {
            return Err(Error::retry(
                "config url is not set, and a header with a secret is never sent to a task's own URL",
            ));
        }
        Ok(Self { url, method, headers, body, final_statuses: FinalStatuses::from_config()? })
    }
}

fn method() -> Result<Method> {
    let Some(name) = config::get("method") else { return Ok(Method::POST) };
    [Method::POST, Method::PUT, Method::PATCH, Method::DELETE, Method::GET]
        .into_iter()
        .find(|method| method.as_str().eq_ignore_ascii_case(&name))
        .ok_or_else(|| Error::retry(format!("config method is {name:?}, not POST, PUT, PATCH, DELETE or GET")))
}
