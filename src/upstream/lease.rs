//! The use of a connection for one request.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use super::{
    Interim, Request, SendError,
    http1::H1Connection,
    http2::{H2Connection, OpenStream},
};
use crate::{
    message::{Body, BodyError, Frame, ResponseHead},
    net::Socket,
};

/// Dropping it cancels the request. Once the response's head has come, it is that response's body.
pub struct Lease {
    pub(super) connection: Connection,
    pub(super) is_reused: bool,
}

pub(super) enum Connection {
    Http1(Box<H1Connection>),
    Http2(Arc<H2Connection>, Option<Box<OpenStream>>),
}

impl Lease {
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// For an HTTP/1 connection.
    pub fn exclusive_socket(&self) -> Option<&Socket> {
        match &self.connection {
            Connection::Http1(connection) => Some(&connection.io.stream),
            Connection::Http2(..) => None,
        }
    }

    /// After a 101, which only HTTP/1 has.
    pub fn into_upgraded(self) -> Option<Box<H1Connection>> {
        match self.connection {
            Connection::Http1(connection) => Some(connection),
            Connection::Http2(..) => None,
        }
    }

    /// After a failure: whether the app's kernel has reset the connection. It does that when a process dies with bytes
    /// unread, or when they come later. One that had read them all closes the connection in the usual way.
    pub fn was_reset(&self) -> bool {
        match &self.connection {
            Connection::Http1(connection) => connection.io.stream.was_reset(),
            Connection::Http2(shared, _) => shared.socket.was_reset(),
        }
    }

    /// Before a request that cannot be sent again: asks the kernel whether the app has ended the connection.
    pub fn confirm(&self) -> bool {
        match &self.connection {
            Connection::Http1(connection) => connection.io.stream.is_quiet(),
            Connection::Http2(shared, _) => {
                if !shared.socket.is_open() {
                    shared.retire();
                }
                !shared.is_retired()
            }
        }
    }

    /// Resolves with the final response's head.
    pub async fn send(&mut self, request: &mut Request, interim: &impl Interim) -> Result<ResponseHead, SendError> {
        match &mut self.connection {
            Connection::Http1(connection) => connection.send(request, interim).await,
            Connection::Http2(shared, open) => {
                let (head, stream) = shared.send(request, interim).await?;
                *open = Some(stream);
                Ok(head)
            }
        }
    }
}

impl Body for Lease {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        match &mut self.connection {
            Connection::Http1(connection) => connection.poll_frame(cx),
            Connection::Http2(_, None) => Poll::Ready(Ok(None)),
            Connection::Http2(shared, Some(open)) => {
                open.heed_go_away(shared);
                open.poll_frame(cx)
            }
        }
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        match &mut self.connection {
            Connection::Http1(connection) => connection.drive(cx),
            Connection::Http2(_, Some(open)) => open.drive(cx),
            Connection::Http2(_, None) => {}
        }
    }

    fn is_given_up(&self) -> bool {
        matches!(&self.connection, Connection::Http2(_, Some(open)) if open.is_given_up())
    }

    fn is_end(&self) -> bool {
        match &self.connection {
            Connection::Http1(connection) => connection.is_end(),
            Connection::Http2(_, open) => open.as_ref().is_none_or(|open| open.is_end()),
        }
    }

    fn length(&self) -> Option<u64> {
        match &self.connection {
            Connection::Http1(connection) => connection.length(),
            Connection::Http2(_, open) => open.as_ref()?.length(),
        }
    }
}
