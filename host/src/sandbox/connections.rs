//! The connections that guests' HTTP requests share: how they are opened, how many there may be, and for how long.

use std::cell::RefCell;
use std::error::Error as _;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, Uri, header};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Error;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::io::Errno;
use tokio::sync::{Semaphore, SemaphorePermit};
use tower_service::Service;
use wasmtime_wasi_http::WasiBody;

use super::descriptors;
use super::origins::{Reach, is_public};

/// Less than the 5 s after which Node and Apache close an idle connection, which would fail a request in flight.
const IDLE_CONNECTION_LIFE: Duration = Duration::from_secs(4);
/// A name is looked up only for a new connection, so this is how soon a busy executor follows a change of DNS.
const POOL_LIFE: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Client = hyper_util::client::legacy::Client<HttpsConnector<Connector>, SharedBody>;

/// A permit for each connection that may yet be opened.
static ROOM: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(descriptors::for_guests()));

static TLS: LazyLock<rustls::ClientConfig> = LazyLock::new(|| {
    let tls = || {
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("the provider supports them")
    };
    let trusting = tls().with_native_roots().unwrap_or_else(|error| {
        tracing::warn!("HTTPS will fail, as the system has no CA certificates: {error}");
        tls().with_root_certificates(rustls::RootCertStore::empty())
    });
    trusting.with_no_client_auth()
});

thread_local! {
    /// An address is checked only when it is dialled, so each reach has its own pool.
    static POOLS: RefCell<[Option<(Client, Instant)>; 2]> = RefCell::default();
}

/// Sends a request. After an error that [`is_shortage`], nothing was sent, and it may be given again.
pub fn send(mut request: Request<SharedBody>, reach: Reach) -> impl Future<Output = Result<Response<Incoming>, Error>> {
    // Idle connections to some hosts must not take all the room from requests to others.
    if ROOM.available_permits() < descriptors::for_guests() / 4 {
        request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    POOLS.with_borrow_mut(|pools| {
        let pool = &mut pools[reach as usize];
        // The old pool's connections close as their requests end.
        pool.take_if(|(_, made)| made.elapsed() > POOL_LIFE);
        pool.get_or_insert_with(|| (client(reach), Instant::now())).0.request(request)
    })
}

pub fn causes(error: &Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |cause| (*cause).source())
}

/// Whether no connection could be opened for lack of a file descriptor.
pub fn is_shortage(error: &Error) -> bool {
    let mut numbers = causes(error).filter_map(|cause| Errno::from_io_error(cause.downcast_ref()?));
    error.is_connect() && numbers.any(|number| [Errno::MFILE, Errno::NFILE].contains(&number))
}

fn client(reach: Reach) -> Client {
    let mut tcp = HttpConnector::new_with_resolver(Resolver(reach));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let tls = HttpsConnectorBuilder::new().with_tls_config(TLS.clone()).https_or_http().enable_http1();
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_CONNECTION_LIFE)
        .build(tls.wrap_connector(Connector(tcp)))
}

/// A request's body, which outlives a try that got no connection.
#[derive(Clone)]
pub struct SharedBody(Arc<Mutex<WasiBody>>);

impl From<WasiBody> for SharedBody {
    fn from(body: WasiBody) -> Self {
        Self(Arc::new(body.into()))
    }
}

impl Body for SharedBody {
    type Data = <WasiBody as Body>::Data;
    type Error = <WasiBody as Body>::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        Pin::new(&mut *self.0.lock().unwrap()).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().unwrap().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().unwrap().size_hint()
    }
}

/// Fails at once when there is no room. If it waited, the pool would go on waiting after its request had got an idle
/// connection, and those waits would pile up.
#[derive(Clone)]
struct Connector(HttpConnector<Resolver>);

impl Service<Uri> for Connector {
    type Response = Pin<Counted>;
    type Error = Box<dyn std::error::Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connecting = self.0.call(uri);
        Box::pin(async move {
            let _permit = ROOM.try_acquire().map_err(|_| std::io::Error::from(Errno::MFILE))?;
            Ok(Pin::new(Counted { socket: connecting.await?, _permit }))
        })
    }
}

/// A socket with its permit. In a `Pin` it reads and writes as the socket does.
struct Counted {
    socket: TokioIo<tokio::net::TcpStream>,
    _permit: SemaphorePermit<'static>,
}

impl Deref for Counted {
    type Target = TokioIo<tokio::net::TcpStream>;

    fn deref(&self) -> &Self::Target {
        &self.socket
    }
}

impl DerefMut for Counted {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.socket
    }
}

impl Connection for Pin<Counted> {
    fn connected(&self) -> Connected {
        (**self).connected()
    }
}

/// Gives the connector only the addresses that may be dialled, so a second look-up cannot differ from the check.
#[derive(Clone)]
struct Resolver(Reach);

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("{0}")]
    Failed(#[source] std::io::Error),
    #[error("not a public address")]
    NotPublic,
}

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = LookupError;
    type Future = BoxFuture<'static, Result<Self::Response, LookupError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), LookupError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let reach = self.0;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await.map_err(LookupError::Failed)?;
            let allowed: Vec<_> =
                found.filter(|address| reach == Reach::AnyAddress || is_public(address.ip())).collect();
            if allowed.is_empty() { Err(LookupError::NotPublic) } else { Ok(allowed.into_iter()) }
        })
    }
}
