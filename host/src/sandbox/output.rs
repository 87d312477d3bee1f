//! A guest's log, standard output and standard error: bounded, redacted, and sent to `tracing` line by line.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use bytes::Bytes;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};

use super::Policy;
use super::bindings::ondue::executor::log::Level;
use crate::task::attempt::Attempt;
use crate::task::text::{clip, printable};

/// What one attempt may send to the daemon's log.
const MOST_LINES: usize = 200;
const MOST_BYTES: usize = 64 << 10;
const LINE_BYTES: usize = 4096;
/// What is stored with a failed attempt.
const KEPT_LINES: usize = 10;
const KEPT_LINE_BYTES: usize = 400;
/// The last lines of standard error explain a trap: a panic takes three.
const LAST_WORDS_LINES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub struct Output {
    policy: Arc<Policy>,
    names: [Arc<str>; 3],
    lines: usize,
    bytes: usize,
    unfinished: [Vec<u8>; 2],
    /// The latest lines, and whether each came from standard error.
    kept: VecDeque<(String, bool)>,
    keeps_all: bool,
    /// The host's last refusal, which a guest may have seen only as an error code.
    pub refusal: Option<String>,
}

impl Output {
    pub fn new(policy: &Arc<Policy>, attempt: &Attempt, keeps_all: bool) -> Self {
        let names = [&attempt.queue, &attempt.executor, &attempt.id].map(Arc::clone);
        Self {
            policy: policy.clone(),
            names,
            lines: 0,
            bytes: 0,
            unfinished: Default::default(),
            kept: VecDeque::new(),
            keeps_all,
            refusal: None,
        }
    }

    pub fn log(&mut self, level: Level, message: &[u8]) {
        self.line(level, message, false);
    }

    pub fn refuse(&mut self, reason: String) {
        self.log(Level::Warn, reason.as_bytes());
        self.refusal = Some(reason);
    }

    fn line(&mut self, level: Level, message: &[u8], from_stderr: bool) {
        let text = self.policy.secrets.redact(message.trim_ascii_end(), LINE_BYTES);
        let [queue, executor, task] = self.names.each_ref().map(|name| &**name);
        if self.lines < MOST_LINES && self.bytes < MOST_BYTES {
            let line = printable(&text);
            match level {
                Level::Trace => tracing::trace!(target: "guest", queue, executor, task, "{line}"),
                Level::Debug => tracing::debug!(target: "guest", queue, executor, task, "{line}"),
                Level::Info => tracing::info!(target: "guest", queue, executor, task, "{line}"),
                Level::Warn => tracing::warn!(target: "guest", queue, executor, task, "{line}"),
                Level::Error => tracing::error!(target: "guest", queue, executor, task, "{line}"),
            }
            (self.lines, self.bytes) = (self.lines + 1, self.bytes + line.len());
            if self.lines == MOST_LINES || self.bytes >= MOST_BYTES {
                tracing::warn!(target: "guest", queue, executor, task, "the rest of this attempt's output is dropped");
            }
        }
        let (most_lines, most_bytes) =
            if self.keeps_all { (MOST_LINES, LINE_BYTES) } else { (KEPT_LINES, KEPT_LINE_BYTES) };
        if self.kept.len() == most_lines {
            self.kept.pop_front();
        }
        self.kept.push_back((clip(&text, most_bytes).into_owned(), from_stderr));
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let most = LINE_BYTES + self.policy.secrets.longest() + 1;
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            let line = &mut self.unfinished[stream as usize];
            line.extend(&part[..part.len().min(most - line.len())]);
            if part.ends_with(b"\n") {
                self.end_line(stream);
            }
        }
    }

    fn end_line(&mut self, stream: Stream) {
        let line = std::mem::take(&mut self.unfinished[stream as usize]);
        // Rust's hint after a panic cannot be followed here.
        if !line.trim_ascii().is_empty() && !line.starts_with(b"note: run with `RUST_BACKTRACE") {
            let from_stderr = stream == Stream::Stderr;
            self.line(if from_stderr { Level::Warn } else { Level::Info }, &line, from_stderr);
        }
    }

    pub fn flush(&mut self) {
        self.end_line(Stream::Stdout);
        self.end_line(Stream::Stderr);
    }

    pub fn last_words(&self) -> String {
        let lines: Vec<&str> =
            self.kept.iter().filter(|(_, from_stderr)| *from_stderr).map(|(line, _)| line.trim()).collect();
        lines[lines.len().saturating_sub(LAST_WORDS_LINES)..].join(" ")
    }

    pub fn take_kept(&mut self) -> Vec<String> {
        self.kept.drain(..).map(|(line, _)| line).collect()
    }
}

/// One of a guest's two streams.
#[derive(Clone)]
pub struct Pipe(pub Arc<Mutex<Output>>, pub Stream);

impl IsTerminal for Pipe {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Pipe {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

impl OutputStream for Pipe {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        // A write cannot be interrupted, so its size is held to what was offered.
        if bytes.len() > MOST_BYTES {
            return Err(wasmtime_wasi::p2::StreamError::trap("a write was larger than check-write allowed"));
        }
        self.0.lock().unwrap().write(self.1, &bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MOST_BYTES)
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Pipe {
    async fn ready(&mut self) {}
}

impl tokio::io::AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<std::io::Result<usize>> {
        self.0.lock().unwrap().write(self.1, bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
