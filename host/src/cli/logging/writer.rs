//! Writing the log on a thread of its own. When nobody reads standard error, only that thread waits, and the lines that
//! do not fit in its buffer are dropped and counted.

use std::io::Write;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::worker::metrics;

/// Some 20,000 lines, which carries a log collector through a restart.
const BUFFER_BYTES: usize = 4 << 20;
const FLUSH_WITHIN: Duration = Duration::from_secs(1);

struct Buffer {
    unwritten: Vec<u8>,
    is_writing: bool,
    dropped: u64,
}

static BUFFER: Mutex<Buffer> = Mutex::new(Buffer { unwritten: Vec::new(), is_writing: false, dropped: 0 });
static FILLED: Condvar = Condvar::new();
static EMPTIED: Condvar = Condvar::new();

/// Each write is one whole line.
pub struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let mut buffer = BUFFER.lock().unwrap();
        if buffer.unwritten.len() >= BUFFER_BYTES {
            buffer.dropped += 1;
            metrics::dropped_log_line();
        } else {
            buffer.unwritten.extend_from_slice(line);
            if !buffer.is_writing {
                FILLED.notify_one();
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn start() -> std::io::Result<fn() -> Lines> {
    std::thread::Builder::new().name("log".into()).spawn(|| {
        loop {
            let (bytes, dropped) = {
                let mut buffer = BUFFER.lock().unwrap();
                buffer.is_writing = false;
                EMPTIED.notify_all();
                let mut buffer = FILLED.wait_while(buffer, |buffer| buffer.unwritten.is_empty()).unwrap();
                buffer.is_writing = true;
                (std::mem::take(&mut buffer.unwritten), std::mem::take(&mut buffer.dropped))
            };
            if dropped > 0 {
                tracing::error!(dropped, "lines of this log were dropped, as standard error was not read fast enough");
            }
            _ = std::io::stderr().write_all(&bytes);
        }
    })?;
    Ok(|| Lines)
}

/// Returns whether everything has been written.
pub fn flush() -> bool {
    let is_busy = |buffer: &mut Buffer| buffer.is_writing || !buffer.unwritten.is_empty();
    BUFFER.lock().is_ok_and(|buffer| {
        EMPTIED.wait_timeout_while(buffer, FLUSH_WITHIN, is_busy).is_ok_and(|(_, wait)| !wait.timed_out())
    })
}
