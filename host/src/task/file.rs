//! Reading a task file as a stream: JSON objects, each on one line or indented over several.

use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::request::{Defaults, MAX_REQUEST_BYTES, TaskRequest};
use super::{Invalid, NewTask};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct TaskFile<R> {
    reader: BufReader<R>,
    defaults: Defaults,
    /// The lines of the task that is being read.
    text: Vec<u8>,
    lines_read: u64,
}

impl<R: Read> TaskFile<R> {
    pub fn new(reader: BufReader<R>, defaults: Defaults) -> Self {
        Self { reader, defaults, text: Vec::new(), lines_read: 0 }
    }

    /// The next task and the number of its first line, or `None` at the end of the file.
    ///
    /// `before_waiting` is called ahead of each read that may have to wait for a slow writer.
    pub fn next_task(&mut self, before_waiting: &mut impl FnMut()) -> Option<(u64, Result<NewTask, Invalid>)> {
        loop {
            self.text.clear();
            let line = self.lines_read + 1;
            match self.read_line(before_waiting) {
                Ok(0) => return None,
                Ok(_) => {}
                Err(error) => return Some((line, Err(Invalid(error.to_string())))),
            }
            // Files that were joined keep a byte-order mark each.
            while self.text.starts_with(BYTE_ORDER_MARK) {
                self.text.drain(..BYTE_ORDER_MARK.len());
            }
            let task = match self.parse(line) {
                // The line may be only the start of an object. Trying it alone first keeps JSON Lines to one pass.
                Err(_) if self.text.trim_ascii_start().starts_with(b"{") => {
                    self.read_rest_of_object(before_waiting).and_then(|()| self.parse(line))
                }
                task => task,
            };
            if let Some(task) = task.transpose() {
                return Some((line, task));
            }
        }
    }

    /// `None` for a blank line.
    fn parse(&self, first_line: u64) -> Result<Option<NewTask>, Invalid> {
        let json = str::from_utf8(&self.text).map_err(|error| Invalid(format!("the task is not UTF-8: {error}")))?;
        match json.trim_end() {
            "" => Ok(None),
            json if json.trim_start().starts_with('[') => Err(Invalid(
                "a task must be one JSON object, not an array; `jq '.[]'` prints an array's items one by one".into(),
            )),
            json => {
                let request = TaskRequest::parse_from_line(json, first_line).map_err(with_advice)?;
                request.into_task(&self.defaults).map(Some)
            }
        }
    }

    /// Adds a line to `text`, and returns its length, which is 0 at the end of the file.
    fn read_line(&mut self, before_waiting: &mut impl FnMut()) -> io::Result<usize> {
        if !self.reader.buffer().contains(&b'\n') {
            before_waiting();
        }
        let room = MAX_REQUEST_BYTES + 1 - self.text.len().min(MAX_REQUEST_BYTES);
        let length = self.reader.by_ref().take(room as u64).read_until(b'\n', &mut self.text)?;
        self.lines_read += 1;
        if self.text.len() > MAX_REQUEST_BYTES {
            return Err(io::Error::other(
                "the task is too long: a param may have 1 MiB, and each task starts on a line of its own",
            ));
        }
        Ok(length)
    }

    /// Adds lines to `text` until its object ends or stops being JSON. Parsing `text` then tells which it was.
    fn read_rest_of_object(&mut self, before_waiting: &mut impl FnMut()) -> Result<(), Invalid> {
        let object = GrowingText { file: self, position: 0, before_waiting };
        match IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(object)) {
            Err(error) if error.is_io() => Err(Invalid(io::Error::from(error).to_string())),
            _ => Ok(()),
        }
    }
}

/// Serde's words for what follows an object on its last line do not say what a task file should have there.
fn with_advice(error: Invalid) -> Invalid {
    if !error.0.starts_with("trailing characters") {
        return error;
    }
    Invalid(format!("{error}: a task must be followed by the end of its line (LF or CRLF), with no comma"))
}

/// Gives a file's `text` from its start, and adds a line to it whenever more is asked for.
struct GrowingText<'a, R, F> {
    file: &'a mut TaskFile<R>,
    position: usize,
    before_waiting: &'a mut F,
}

impl<R: Read, F: FnMut()> Read for GrowingText<'_, R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position == self.file.text.len() {
            self.file.read_line(self.before_waiting)?;
        }
        let length = (&self.file.text[self.position..]).read(buffer)?;
        self.position += length;
        Ok(length)
    }
}
