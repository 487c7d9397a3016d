//! A request without a body, kept in case it has to be sent again.
//!
//! Nearly every GET needs a copy, and nearly none is ever used. A clone of its headers would cost a twelfth of a request's
//! instructions. So the copy is the bytes that go to the socket, and they are parsed only when they are needed.

use std::{future::ready, io::IoSlice};

use anyhow::Context;
use http::{Request, Response, request::Parts};
use hyper::{body::Incoming, server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::HeaderCase;
use crate::net::protocol::{MAX_HEAD_BYTES, MAX_HEADERS};

#[derive(Default)]
pub struct HeadCopy {
    bytes: Vec<u8>,
    /// How many of them the socket has taken. `None` while no copy is wanted.
    written: Option<usize>,
}

impl HeadCopy {
    pub fn start(&mut self) {
        self.written = Some(0);
    }

    /// An idle connection does not keep the room that one huge head needed.
    pub fn stop(&mut self) {
        self.written = None;
        self.bytes.clear();
        self.bytes.shrink_to(4096);
    }

    /// Notes a write. What the socket did not take is kept too, until the next write offers it again.
    pub fn record(&mut self, offered: &[IoSlice<'_>], taken: usize) {
        let Some(written) = &mut self.written else { return };
        self.bytes.truncate(*written);
        offered.iter().for_each(|piece| self.bytes.extend_from_slice(piece));
        *written += taken;
    }

    /// Only hyper's server can make the record of each name's spelling that its client then follows.
    pub async fn restore(self, case: HeaderCase) -> anyhow::Result<Parts> {
        let head = Mutex::new(None);
        let keep_head = service_fn(|request: Request<Incoming>| {
            *head.lock() = Some(request.into_parts().0);
            ready(http::Result::Ok(Response::new(String::new())))
        });
        // The limits leave room for what anteroom has added to a head, such as `Forwarded`.
        Builder::new()
            .keep_alive(false)
            .half_close(true)
            .header_read_timeout(None)
            .preserve_header_case(case == HeaderCase::AsReceived)
            .max_headers(2 * MAX_HEADERS)
            .max_header_size(self.bytes.len() + MAX_HEAD_BYTES)
            .max_buf_size(self.bytes.len() + MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(tokio::io::join(&self.bytes[..], tokio::io::sink())), keep_head)
            .await?;
        head.into_inner().context("no copy of the request was kept")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &[u8] = b"DELETE /a?b HTTP/1.1\r\nX: \r\nY: \xff: z\r\nX: 2\r\n\r\n";

    #[tokio::test]
    async fn the_head_is_whole_however_little_the_socket_took() {
        let request = Request::delete("/a?b").header("x", "").header("y", &b"\xff: z"[..]).header("x", "2");
        let expected = format!("{:?}", request.body(()).unwrap().into_parts().0);
        for writes in [&[0][..], &[HEAD.len()], &[0, 7, 0, 9], &[3, HEAD.len() - 3]] {
            let (mut copy, mut rest) = (HeadCopy::default(), HEAD);
            copy.start();
            copy.record(&[IoSlice::new(b"GET /earlier HTTP/1.1\r\n\r\n")], 25);
            copy.stop();
            copy.start();
            for &taken in writes {
                copy.record(&[IoSlice::new(&rest[..1]), IoSlice::new(&rest[1..])], taken);
                rest = &rest[taken..];
            }
            assert_eq!(format!("{:?}", copy.restore(HeaderCase::Title).await.unwrap()), expected, "{writes:?}");
        }
    }

    #[tokio::test]
    async fn nothing_is_kept_unasked() {
        let mut copy = HeadCopy::default();
        copy.record(&[IoSlice::new(HEAD)], HEAD.len());
        assert!(copy.restore(HeaderCase::Title).await.is_err());
    }
}
