//! Accepting connections, with bounds on how many there are and how long each may take.

use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::sandbox::descriptors;

/// For a request's head, and so also for an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(15);
const HEAD_BYTES: usize = 64 << 10;
/// A connection is asked to close after the first, and is closed after both, which ends a client that never reads.
const LIFE: Duration = Duration::from_secs(300);
const LAST_REQUEST: Duration = Duration::from_secs(120);

/// Even with descriptors to spare there is a bound, since each connection has its buffers.
pub fn most_connections() -> usize {
    descriptors::for_api().min(8192)
}

pub async fn serve(listener: std::net::TcpListener, router: axum::Router) -> std::io::Result<()> {
    // The standard library's backlog of 128 would make a burst of new connections wait a second.
    rustix::net::listen(&listener, most_connections() as i32)?;
    listener.set_nonblocking(true)?;
    let (listener, room) = (tokio::net::TcpListener::from_std(listener)?, Arc::new(Semaphore::new(most_connections())));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES);
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let connection = http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let mut connection = std::pin::pin!(connection);
            if timeout(LIFE, connection.as_mut()).await.is_err() {
                connection.as_mut().graceful_shutdown();
                _ = timeout(LAST_REQUEST, connection).await;
            }
            drop(permit);
        });
    }
    Ok(())
}
