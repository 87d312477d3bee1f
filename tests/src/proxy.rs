//! A TCP proxy in front of a Redis on loopback, which can lose replies, hold requests, drop connections, go silent or add delay.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Barrier;

use crate::{RUNTIME, block_on};

pub struct Proxy {
    pub port: u16,
    faults: Arc<Faults>,
    server: tokio::task::JoinHandle<()>,
}

#[derive(Default)]
struct Faults {
    /// Connections with a lower number than these have been dropped, or gone silent.
    dropped_below: AtomicU64,
    silent_below: AtomicU64,
    connections: AtomicU64,
    /// The next request with these bytes reaches Redis, and its connection closes in place of the reply.
    lose_reply_to: Mutex<Option<Vec<u8>>>,
    replies_lost: AtomicU64,
    /// The next request with these bytes waits at the barrier twice.
    hold: Mutex<Option<(Vec<u8>, Arc<Barrier>)>>,
}

impl Proxy {
    pub fn to(port: u16) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (own_port, faults) = (listener.local_addr().unwrap().port(), Arc::<Faults>::default());
        let shared = faults.clone();
        let server = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, port, shared.clone()));
            }
        });
        Self { port: own_port, faults, server }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn lose_reply_to(&self, request_part: &str) {
        *self.faults.lose_reply_to.lock().unwrap() = Some(request_part.into());
    }

    pub fn replies_lost(&self) -> u64 {
        self.faults.replies_lost.load(Relaxed)
    }

    /// Runs `cause`, and then `meanwhile` while the next request with these bytes is kept from Redis.
    pub fn hold(&self, request_part: &str, cause: impl FnOnce(), meanwhile: impl FnOnce()) {
        let barrier = Arc::new(Barrier::new(2));
        *self.faults.hold.lock().unwrap() = Some((request_part.into(), barrier.clone()));
        cause();
        block_on(async { tokio::time::timeout(Duration::from_secs(30), barrier.wait()).await }).expect("the request");
        meanwhile();
        block_on(barrier.wait());
    }

    pub fn drop_connections(&self) {
        self.faults.dropped_below.store(self.faults.connections.load(Relaxed), Relaxed);
    }

    /// The connections that are open stay open and carry nothing more.
    pub fn black_hole_connections(&self) {
        self.faults.silent_below.store(self.faults.connections.load(Relaxed), Relaxed);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn relay(mut client: TcpStream, port: u16, faults: Arc<Faults>) -> std::io::Result<()> {
    let number = faults.connections.fetch_add(1, Relaxed);
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut request, mut reply, mut doomed) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    loop {
        let (from_client, read) = tokio::select! {
            read = client.read(&mut request) => (true, read?),
            read = server.read(&mut reply) => (false, read?),
        };
        if read == 0 || number < faults.dropped_below.load(Relaxed) {
            return Ok(());
        } else if number < faults.silent_below.load(Relaxed) {
            continue;
        } else if from_client {
            let is_wanted = |part: &mut Vec<u8>| request[..read].windows(part.len()).any(|window| window == part);
            doomed |= faults.lose_reply_to.lock().unwrap().take_if(is_wanted).is_some();
            let held = faults.hold.lock().unwrap().take_if(|(part, _)| is_wanted(part));
            if let Some((_, barrier)) = held {
                barrier.wait().await;
                barrier.wait().await;
            }
            server.write_all(&request[..read]).await?;
        } else if doomed {
            // What came may be the reply to an earlier request, so the doomed one is given time to run.
            tokio::time::sleep(Duration::from_millis(20)).await;
            faults.replies_lost.fetch_add(1, Relaxed);
            return Ok(());
        } else {
            client.write_all(&reply[..read]).await?;
        }
    }
}

/// A proxy that holds each reply back for `delay`. It uses threads, as tokio's timer is too coarse. Returns its port.
pub fn delaying(port: u16, delay: Duration) -> u16 {
    use std::io::{Read, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = listener.local_addr().unwrap().port();
    let relay = move |mut client: std::net::TcpStream| {
        let mut server = std::net::TcpStream::connect(("127.0.0.1", port))?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || {
            std::io::copy(&mut from_client, &mut to_server).and(to_server.shutdown(std::net::Shutdown::Both))
        });
        let (hold, held) = std::sync::mpsc::channel::<(std::time::Instant, Vec<u8>)>();
        std::thread::spawn(move || {
            held.iter().try_for_each(|(until, bytes)| {
                std::thread::sleep(until.saturating_duration_since(std::time::Instant::now()));
                client.write_all(&bytes)
            })?;
            client.shutdown(std::net::Shutdown::Both)
        });
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 18];
            while let Ok(read @ 1..) = server.read(&mut buffer) {
                _ = hold.send((std::time::Instant::now() + delay, buffer[..read].to_vec()));
            }
        });
        std::io::Result::Ok(())
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = relay(client)));
    own_port
}
