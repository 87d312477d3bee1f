//! Messages to and from PostgreSQL. A call here may be abandoned at any point, and the next one carries on.

use bytes::{Buf, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message, READY_FOR_QUERY_TAG};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::database::value::{MOST_BYTES, over_the_limit};
use crate::database::{Error, Kind};

const BUFFER_BYTES: usize = 16 << 10;
/// Bytes travel in hex, at twice their size.
const LONGEST_MESSAGE: usize = 2 * MOST_BYTES + BUFFER_BYTES;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Wire {
    stream: Box<dyn Stream>,
    /// What the next wait for a message sends first.
    pub outgoing: BytesMut,
    incoming: BytesMut,
    /// How much of a message that is being skipped has yet to be dropped.
    skipping: usize,
}

impl Wire {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, outgoing: BytesMut::new(), incoming: BytesMut::new(), skipping: 0 }
    }

    pub async fn receive(&mut self) -> Result<Message, Error> {
        loop {
            if Header::parse(&self.incoming)?.is_some_and(|header| header.len() as usize > LONGEST_MESSAGE) {
                return Err(over_the_limit());
            }
            match Message::parse(&mut self.incoming)? {
                Some(message) => {
                    if matches!(message, Message::ReadyForQuery(_)) {
                        self.shrink();
                    }
                    return Ok(message);
                }
                None => self.read_more().await?,
            }
        }
    }

    /// Drops messages of any size, up to the one that ends an exchange.
    pub async fn skip_to_ready(&mut self) -> Result<(), Error> {
        loop {
            let dropped = self.skipping.min(self.incoming.len());
            self.incoming.advance(dropped);
            self.skipping -= dropped;
            let Some(header) = Header::parse(&self.incoming)? else {
                self.read_more().await?;
                continue;
            };
            self.skipping = 1 + header.len() as usize;
            if header.tag() == READY_FOR_QUERY_TAG {
                return Ok(());
            }
        }
    }

    pub async fn read_more(&mut self) -> Result<(), Error> {
        self.stream.write_all_buf(&mut self.outgoing).await?;
        self.stream.flush().await?;
        self.incoming.reserve(BUFFER_BYTES / 2);
        match self.stream.read_buf(&mut self.incoming).await? {
            0 => Err(Error::unavailable("the server closed the connection")),
            _ => Ok(()),
        }
    }

    /// An idle connection is charged to no budget, so it must not keep the buffers of one large statement.
    fn shrink(&mut self) {
        for buffer in [&mut self.incoming, &mut self.outgoing] {
            if buffer.try_reclaim(16 * BUFFER_BYTES) {
                *buffer = BytesMut::from(&buffer[..]);
            }
        }
    }
}

/// It leaves out the error's detail, which quotes rows.
pub fn error(body: &ErrorResponseBody) -> Error {
    let field = |tag: u8| {
        let field = body.fields().find(|field| Ok(field.type_() == tag)).ok()??;
        Some(String::from_utf8_lossy(field.value_bytes()).into_owned())
    };
    let (sqlstate, message) = (field(b'C').unwrap_or_default(), field(b'M').unwrap_or_default());
    let is_fatal = field(b'V').or(field(b'S')).is_some_and(|severity| severity != "ERROR");
    let kind = match &*sqlstate {
        // A standby ends a connection with the code of a serialization failure.
        _ if is_fatal => Kind::Unavailable,
        "40001" | "40P01" => Kind::Contention,
        // A table has changed since the statement was prepared.
        "0A000" if field(b'R').as_deref() == Some("RevalidateCachedQuery") => Kind::Contention,
        // PgBouncer has no server to give. PostgreSQL's own errors name their routine.
        "08P01" if field(b'R').is_none() => Kind::Unavailable,
        // The disk is full; or a function has dropped this connection's prepared statements.
        "53100" | "26000" => Kind::Unavailable,
        _ => Kind::Statement,
    };
    Error { kind, sqlstate, message, number: None, constraint: field(b'n') }
}
