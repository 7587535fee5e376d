//! Injected disk faults. A test binary that includes this file interposes on the C library's `write`, `fsync` and
//! `fdatasync`.
#![allow(unsafe_code)]
#![allow(dead_code, reason = "no suite uses all of this")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, ptr};

use parking_lot::Mutex;

const EIO: c_int = 5;
const ENOSPC: c_int = 28;

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    /// Writes half of a buffer, and finds the disk full once little is left.
    Write,
    Sync,
    /// Succeeds after [`SLOW_SYNC_TIME`].
    SlowSync,
}

pub const SLOW_SYNC_TIME: Duration = Duration::from_millis(150);

/// Each call that fails, the start of the paths that it fails on, and how many more times.
static FAULTS: Mutex<Vec<(Call, String, usize)>> = Mutex::new(Vec::new());
static ACTIVE_FAULT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// An injected fault, active until it is dropped.
pub struct Fault(String);

impl Fault {
    pub fn new(call: Call, path: impl AsRef<Path>, times: usize) -> Self {
        let path = path.as_ref().display().to_string();
        FAULTS.lock().push((call, path.clone(), times));
        ACTIVE_FAULT_COUNT.fetch_add(1, SeqCst);
        Self(path)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        FAULTS.lock().retain(|(_, path, _)| *path != self.0);
        ACTIVE_FAULT_COUNT.fetch_sub(1, SeqCst);
    }
}

fn should_inject(call: Call, file: c_int) -> bool {
    let path = (ACTIVE_FAULT_COUNT.load(SeqCst) > 0).then(|| fs::read_link(format!("/proc/self/fd/{file}")));
    let Some(Ok(path)) = path else { return false };
    let mut faults = FAULTS.lock();
    let mut active = faults.iter_mut().filter(|(failing, _, times)| *failing == call && *times > 0);
    active.find(|(_, start, _)| path.to_string_lossy().starts_with(start)).map(|fault| fault.2 -= 1).is_some()
}

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    safe fn __errno_location() -> *mut c_int;
}

/// The C library's function called `name`.
///
/// # Safety
/// `F` must be its type.
unsafe fn get_libc_function<F>(name: &CStr) -> F {
    const RTLD_NEXT: *mut c_void = ptr::without_provenance_mut(usize::MAX);
    // SAFETY: the name ends in a zero, and the caller guarantees the type.
    unsafe { std::mem::transmute_copy(&dlsym(RTLD_NEXT, name.as_ptr())) }
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: it is this thread's `errno`.
    unsafe { *__errno_location() = errno };
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(file: c_int, bytes: *const c_void, len: usize) -> isize {
    type Write = unsafe extern "C" fn(c_int, *const c_void, usize) -> isize;
    let len = match should_inject(Call::Write, file) {
        true if len < 8 => return fail(ENOSPC) as isize,
        true => len / 2,
        false => len,
    };
    // SAFETY: that is `write`'s type, and it gets no more than the caller's bytes.
    unsafe { get_libc_function::<Write>(c"write")(file, bytes, len) }
}

fn sync(name: &CStr, file: c_int) -> c_int {
    if should_inject(Call::SlowSync, file) {
        std::thread::sleep(SLOW_SYNC_TIME);
    }
    if should_inject(Call::Sync, file) {
        fail(EIO)
    } else {
        // SAFETY: both kinds of sync have that type.
        unsafe { get_libc_function::<extern "C" fn(c_int) -> c_int>(name)(file) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    sync(c"fsync", file)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    sync(c"fdatasync", file)
}

/// The `times` of a fault that lasts until it is dropped.
pub const ALWAYS: usize = usize::MAX;
