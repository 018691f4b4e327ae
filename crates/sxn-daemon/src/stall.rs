//! Keeps the main thread from waiting. A call that may never return goes through [`limit`], and its
//! caller through [`in_background`].

pub use sxn_host::stall::{RemoteMounts, TIMEOUT, is_stall, limit, lock};

/// Does `work` on another thread, while the main thread goes on with other tasks.
pub async fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(outcome) => outcome,
        // The daemon is on its way out.
        Err(_) => std::future::pending().await,
    }
}
