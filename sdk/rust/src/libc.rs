//! Stand-ins for the C library's `write` and `writev`, which every plugin links for a panic's message.
//!
//! Those can write to files, sockets and terminals, so they import some twenty WASI functions, and each import is
//! linked anew for every task. A plugin can write only to its two output streams.

use std::ffi::c_int;
use std::io::IoSlice;

use wasip2::cli::{stderr::get_stderr, stdout::get_stdout};

/// The most that `blocking-write-and-flush` takes.
const MOST_BYTES: usize = 4096;

fn write_some(descriptor: c_int, bytes: &[u8]) -> isize {
    let stream = if descriptor == 1 { get_stdout() } else { get_stderr() };
    let part = &bytes[..bytes.len().min(MOST_BYTES)];
    stream.blocking_write_and_flush(part).map_or(-1, |()| part.len() as isize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(descriptor: c_int, bytes: *const u8, length: usize) -> isize {
    // SAFETY: the caller passes that many bytes.
    if length == 0 { 0 } else { write_some(descriptor, unsafe { std::slice::from_raw_parts(bytes, length) }) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn writev(descriptor: c_int, parts: *const IoSlice<'_>, count: c_int) -> isize {
    // SAFETY: the caller passes that many `iovec`s, whose layout an `IoSlice` has.
    let mut parts = (0..count as usize).map(|index| unsafe { &*parts.add(index) });
    parts.find(|part| !part.is_empty()).map_or(0, |part| write_some(descriptor, part))
}
