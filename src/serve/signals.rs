//! The signals that stop a server.

use std::io;

/// Ends the process without the exit handlers of CUDA and NIXL, which would free what their threads use.
pub(super) fn exit(status: i32) -> ! {
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Ends at the first SIGTERM or Ctrl-C after this call. A second one ends the process at once.
pub(super) fn stop() -> io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut next = {
        use tokio::signal::unix::{SignalKind, signal};
        let (mut term, mut int) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        async move || {
            tokio::select! {
                _ = term.recv() => {}
                _ = int.recv() => {}
            }
        }
    };
    #[cfg(not(unix))]
    let mut next = async || drop(tokio::signal::ctrl_c().await);

    let (stopping, stopped) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        next().await;
        stopping.send(()).ok();
        next().await;
        eprintln!("error: stopped by a second signal, with requests in progress");
        exit(1);
    });
    Ok(async { stopped.await.unwrap_or_default() })
}
