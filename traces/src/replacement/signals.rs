//! Holds back the signals that end a process, while a file has a temporary name.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

const SIGNALS: [c_int; 3] = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];

/// Handlers belong to the whole process, so one thread at a time may swap them.
static TURN: Mutex<()> = Mutex::new(());
/// A bit for each signal that has come.
static PENDING: AtomicI32 = AtomicI32::new(0);

/// A signal that comes while this lives takes its usual effect when this is dropped. A mask would
/// not do: it covers one thread, and the signal would go to another.
pub(super) struct Deferred {
    handlers: [libc::sigaction; SIGNALS.len()],
    _turn: MutexGuard<'static, ()>,
}

extern "C" fn note(signal: c_int) {
    PENDING.fetch_or(1 << signal, Ordering::SeqCst);
}

impl Deferred {
    pub(super) fn new() -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: all zeros is a valid `sigaction`, both pointers are to live values, and `note`
        // only touches an atomic, which a handler may do.
        let handlers = SIGNALS.map(|signal| unsafe {
            let [mut new, mut old]: [libc::sigaction; 2] = std::mem::zeroed();
            new.sa_sigaction = note as extern "C" fn(c_int) as libc::sighandler_t;
            new.sa_flags = libc::SA_RESTART;
            libc::sigaction(signal, &new, &mut old);
            old
        });
        Self { handlers, _turn: turn }
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        for (signal, handler) in SIGNALS.into_iter().zip(&self.handlers) {
            // SAFETY: `handler` is what the system returned for this signal.
            unsafe { libc::sigaction(signal, handler, std::ptr::null_mut()) };
        }
        let pending = PENDING.swap(0, Ordering::SeqCst);
        for signal in SIGNALS.into_iter().filter(|signal| pending & (1 << signal) != 0) {
            // SAFETY: the call touches no memory.
            unsafe { libc::raise(signal) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::Deferred;

    #[test]
    fn a_signal_ends_the_process_only_afterwards() {
        const CHILD: &str = "DEFERRED_SIGNAL_CHILD";
        if std::env::var_os(CHILD).is_some() {
            let deferred = Deferred::new();
            // SAFETY: the call touches no memory.
            unsafe { libc::raise(libc::SIGTERM) };
            eprintln!("renamed");
            return drop(deferred);
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_signal_ends_the_process_only_afterwards", "--nocapture"]).env(CHILD, "1");
        let output = child.output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGTERM));
        assert!(String::from_utf8_lossy(&output.stderr).contains("renamed"));
    }
}
