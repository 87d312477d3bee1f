//! An HTTP server on loopback that records requests. The path says how it answers:
//! `/status/<code>` with the query's pairs as headers, `/slow/<ms>`, `/gate` once the gate is open, `/bytes/<count>`,
//! `/drip` for ever; anything else with 200 and `ok`.
//!
//! For a receiver that misbehaves: `/cut-short/<code>` breaks off its body, `/stalled/<code>` never sends its body,
//! `/quote/<code>` quotes the request's `Authorization` many times, `/busy/<Retry-After>` answers 429, and
//! `/first/<code>` gives that status only to the first request with each `Idempotency-Key`.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, Method, Response, Uri};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;

use crate::{RUNTIME, block_on, ms, now_ms};

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at_ms: u64,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

#[derive(Default)]
pub struct Seen {
    pub requests: Vec<Request>,
    pub connections: HashSet<SocketAddr>,
    /// Requests that have not been answered or given up.
    pub open: usize,
    pub most_open: usize,
}

pub struct Mock {
    pub port: u16,
    shared: Arc<Shared>,
    server: tokio::task::JoinHandle<()>,
}

#[derive(Default)]
struct Shared {
    seen: Mutex<Seen>,
    gate: watch::Sender<bool>,
}

impl Default for Mock {
    fn default() -> Self {
        let listener = block_on(listen());
        let (port, shared) = (listener.local_addr().unwrap().port(), Arc::<Shared>::default());
        let app = axum::Router::new()
            .fallback(answer)
            .layer(axum::extract::DefaultBodyLimit::disable())
            .with_state(shared.clone());
        let server = RUNTIME.spawn(async {
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await.unwrap()
        });
        Self { port, shared, server }
    }
}

impl Mock {
    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// The manifest line that allows it.
    pub fn grant(&self) -> String {
        format!("allow_http = [\"{}\"]\n", self.url(""))
    }

    pub fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        self.shared.seen.lock().unwrap()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.seen().requests.clone()
    }

    pub fn bodies(&self) -> Vec<String> {
        self.seen().requests.iter().map(Request::text).collect()
    }

    pub fn close_gate(&self) {
        self.shared.gate.send_replace(false);
    }

    pub fn open_gate(&self) {
        self.shared.gate.send_replace(true);
    }

    #[track_caller]
    pub fn wait_for_open(&self, count: usize) {
        crate::until(&format!("{count} open requests"), || self.seen().open == count);
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.server.abort();
    }
}

struct Open(Arc<Shared>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.seen.lock().unwrap().open -= 1;
    }
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response<Body> {
    let open = {
        let mut seen = shared.seen.lock().unwrap();
        seen.requests.push(Request {
            method: method.to_string(),
            path: uri.path().into(),
            headers,
            body,
            at_ms: now_ms(),
        });
        seen.connections.insert(peer);
        seen.open += 1;
        seen.most_open = seen.most_open.max(seen.open);
        Open(shared.clone())
    };
    let mut parts = uri.path().split('/').skip(1);
    let (kind, number) =
        (parts.next().unwrap_or_default(), parts.next().and_then(|number| number.parse().ok()).unwrap_or(0));
    let mut response = Response::builder();
    match kind {
        "status" => {
            let pairs = uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
            response =
                pairs.fold(response.status(number as u16), |response, (name, value)| response.header(name, value));
        }
        "cut-short" | "stalled" => {
            let is_cut = kind == "cut-short";
            let end = futures_util::stream::once(async move {
                // The pause lets the status go out before the connection breaks.
                tokio::time::sleep(if is_cut { ms(20) } else { std::time::Duration::MAX }).await;
                Err::<&str, _>(std::io::Error::other("cut short"))
            });
            return response.status(number as u16).header("content-length", 100).body(Body::from_stream(end)).unwrap();
        }
        "quote" => {
            let quote = shared.seen.lock().unwrap().requests.last().unwrap().header("authorization").repeat(200);
            return response.status(number as u16).body(quote.into()).unwrap();
        }
        "busy" => {
            let wait = uri.path().split('/').nth(2).unwrap_or_default().replace("%20", " ");
            response = response.status(429).header("retry-after", wait);
        }
        "first" => {
            let seen = shared.seen.lock().unwrap();
            let keys: Vec<&str> = seen.requests.iter().map(|request| request.header("idempotency-key")).collect();
            if keys.split_last().is_some_and(|(this, earlier)| !earlier.contains(this)) {
                response = response.status(number as u16);
            }
        }
        "slow" => tokio::time::sleep(ms(number)).await,
        "gate" => _ = shared.gate.subscribe().wait_for(|open| *open).await,
        "bytes" => return Response::new(vec![b'x'; number as usize].into()),
        "drip" => {
            let drops = futures_util::stream::unfold(open, async |open| {
                tokio::time::sleep(ms(20)).await;
                Some((Ok::<_, std::io::Error>("x"), open))
            });
            return Response::new(Body::from_stream(drops));
        }
        _ => {}
    }
    response.body("ok".into()).unwrap()
}

/// A server that answers 200 to small requests as cheaply as it can, so that a benchmark measures the client.
pub struct Sink {
    pub port: u16,
    requests: Arc<AtomicUsize>,
}

impl Default for Sink {
    fn default() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let listener = runtime.block_on(listen());
        let (port, requests) = (listener.local_addr().unwrap().port(), Arc::<AtomicUsize>::default());
        let counter = requests.clone();
        let serve = async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(sink(socket, counter.clone()));
            }
        };
        std::thread::spawn(move || runtime.block_on(serve));
        Self { port, requests }
    }
}

impl Sink {
    pub fn requests(&self) -> usize {
        self.requests.load(Relaxed)
    }
}

/// A request ends with its body, a flat JSON object.
async fn sink(mut socket: tokio::net::TcpStream, requests: Arc<AtomicUsize>) -> std::io::Result<()> {
    let mut request = Vec::with_capacity(2048);
    while socket.read_buf(&mut request).await? > 0 {
        if request.ends_with(b"}") {
            request.clear();
            requests.fetch_add(1, Relaxed);
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await?;
        }
    }
    Ok(())
}

/// With room for a thousand guests that connect at once.
async fn listen() -> tokio::net::TcpListener {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).and_then(|()| socket.listen(4096)).unwrap()
}
