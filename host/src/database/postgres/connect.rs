//! Reaching PostgreSQL and logging in.

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::tls;
use super::wire::{self, Wire};
use crate::database::address::{NO_TLS, SslMode};
use crate::database::connection::KEEPALIVE;
use crate::database::{Address, Error};

pub async fn open(address: &Address) -> Result<Wire, Error> {
    let Address { host, port, ssl_mode, .. } = address;
    if address.is_socket() {
        return Ok(Wire::new(Box::new(UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await?)));
    }
    let mut stream = TcpStream::connect((host.as_str(), *port)).await?;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)
        .and(sockopt::set_tcp_keepidle(&stream, KEEPALIVE))
        .map_err(std::io::Error::from)?;
    if *ssl_mode != SslMode::Disable {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        stream.write_all(&request).await?;
        if stream.read_u8().await? == b'S' {
            return Ok(Wire::new(Box::new(tls::connect(address, stream).await?)));
        } else if *ssl_mode != SslMode::Prefer {
            return Err(Error::unavailable(NO_TLS));
        }
    }
    Ok(Wire::new(Box::new(stream)))
}

/// Returns the key with which to cancel the connection's statements.
pub async fn log_in(wire: &mut Wire, address: &Address) -> Result<(i32, i32), Error> {
    let (user, password) = (&address.user, address.password.as_bytes());
    // PgBouncer refuses most other settings here.
    let settings = [
        ("user", &**user),
        ("database", &address.database),
        ("application_name", &address.application_name),
        ("client_encoding", "UTF8"),
        ("DateStyle", "ISO"),
    ];
    let options = address.options.as_deref().map(|options| ("options", options));
    frontend::startup_message(settings.into_iter().chain(options), &mut wire.outgoing)?;

    let (mut scram, mut cancel_key) = (ScramSha256::new(password, ChannelBinding::unsupported()), (0, 0));
    loop {
        let message = wire.receive().await?;
        let out = &mut wire.outgoing;
        match message {
            Message::AuthenticationCleartextPassword => frontend::password_message(password, out)?,
            Message::AuthenticationMd5Password(body) => {
                frontend::password_message(md5_hash(user.as_bytes(), password, body.salt()).as_bytes(), out)?;
            }
            Message::AuthenticationSasl(_) => frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)?,
            Message::AuthenticationSaslContinue(body) => {
                scram.update(body.data())?;
                frontend::sasl_response(scram.message(), out)?;
            }
            Message::AuthenticationSaslFinal(body) => scram.finish(body.data())?,
            Message::AuthenticationOk | Message::ParameterStatus(_) | Message::NoticeResponse(_) => {}
            Message::BackendKeyData(body) => cancel_key = (body.process_id(), body.secret_key()),
            Message::ReadyForQuery(_) => return Ok(cancel_key),
            Message::ErrorResponse(body) => return Err(wire::error(&body)),
            _ => {
                return Err(Error::unavailable(
                    "the server asks for a kind of login other than a password or a certificate",
                ));
            }
        }
    }
}

/// Asks the server to stop whatever statement that connection is running.
pub async fn cancel(address: &Address, (process_id, secret): (i32, i32)) -> Result<(), Error> {
    let mut wire = open(address).await?;
    frontend::cancel_request(process_id, secret, &mut wire.outgoing);
    // The server's only answer is to close the connection. PgBouncer drops a request whose sender has left before that.
    _ = wire.read_more().await;
    Ok(())
}
