//! An HTTP/1 connection to the app. It has no task: whoever has the lease drives both directions.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use anyhow::anyhow;
use http::{Method, StatusCode};
use tracing::debug;

use super::{Interim, Request, RequestBody, SendError, body::CopyBound};
use crate::{
    budget::{Budget, Charge},
    http1::{self, Encoder, Framing, ParsedResponse, Persistence, ResponseParser},
    message::{Body, BodyError, Frame, HeaderCase, ResponseHead},
    net::{Buffered, Descriptor, Socket, tls},
    transport::{
        SendBodyError,
        http1::{BodyReader, Writer},
    },
};

/// This struct, and what the socket and the runtime keep for the connection.
const CONNECTION_BYTES: usize = size_of::<H1Connection>() + 384;

/// Dropping it closes the connection, without waiting for an upload that a frozen app would never take.
pub struct H1Connection {
    pub io: Buffered<Socket>,
    case: HeaderCase,
    upload: Upload,
    /// What is left of the request's body once the response has begun.
    late_body: RequestBody,
    download: BodyReader,
    persistence: Persistence,
    charge: Charge,
    _descriptor: Descriptor,
}

enum Upload {
    Sending(Writer),
    Sent,
    /// The app takes no more. It may have answered all the same, as with a 413.
    Stopped,
}

impl H1Connection {
    pub(super) fn new(socket: Socket, case: HeaderCase, descriptor: Descriptor, budget: &'static Budget) -> Box<Self> {
        Box::new(Self {
            io: Buffered::new(socket, budget),
            case,
            upload: Upload::Sent,
            late_body: RequestBody::default(),
            download: BodyReader::new(Framing::Length(0), budget),
            persistence: Persistence::KeepAlive,
            charge: budget.charge(CONNECTION_BYTES),
            _descriptor: descriptor,
        })
    }

    /// The head stays in `request`, and so does the body unless the response has come.
    pub(super) async fn send(
        &mut self,
        request: &mut Request,
        interim: &impl Interim,
    ) -> Result<ResponseHead, SendError> {
        let Request { head, body } = request;
        let mut writer = Writer::new(self.io.budget);
        let length = body.length();
        writer.begin(|output| Encoder::request(head, length, self.case, output));
        self.upload = Upload::Sending(writer);
        let written_before = self.io.stream.bytes_written();
        let mut parser = ResponseParser::default();
        body.keep_copy(CopyBound::FirstWrite);
        let answered = poll_fn(|cx| {
            self.poll_upload(cx, body).map_err(|error| SendError::Broken(error.into()))?;
            if self.io.stream.bytes_written() > written_before {
                body.drop_copy();
            }
            self.poll_head(cx, &mut parser, &head.method, interim)
        });
        let ParsedResponse { head: response, framing, persistence } = match answered.await {
            Err(SendError::Broken(cause)) if self.io.stream.bytes_written() == written_before && body.rewind() => {
                return Err(SendError::Unsent(cause));
            }
            answered => answered?,
        };
        self.download = BodyReader::new(framing, self.io.budget);
        self.persistence = persistence;
        if let Upload::Sending(_) = self.upload {
            self.late_body = std::mem::take(body);
            // The new protocol begins behind the request's body.
            if response.status == StatusCode::SWITCHING_PROTOCOLS {
                poll_fn(|cx| self.poll_late_upload(cx)).await.map_err(|error| SendError::Broken(error.into()))?;
            }
        }
        Ok(response)
    }

    fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        parser: &mut ResponseParser,
        method: &Method,
        interim: &impl Interim,
    ) -> Poll<Result<ParsedResponse, SendError>> {
        loop {
            let read = self.io.poll_take(cx, |input| {
                if !parser.has_begun() && tls::is_record(input) {
                    return Err(SendError::Tls(anyhow!("the answer is a TLS record")));
                }
                parser.read(input, method).map_err(|error: http1::Error| SendError::Malformed(error.into()))
            });
            let read = ready!(read).map_err(|error| SendError::Broken(error.into()))?;
            self.charge.set(CONNECTION_BYTES + parser.held_bytes());
            match read.ok_or_else(|| SendError::Broken(anyhow!("it closed before the end of a response head")))?? {
                Some(response) if response.head.is_interim() => interim.pass_on(response.head),
                Some(response) => return Poll::Ready(Ok(response)),
                None => {}
            }
        }
    }

    /// An app that takes no more is no error here: its response, or its close, says why.
    fn poll_upload(&mut self, cx: &mut Context<'_>, body: &mut RequestBody) -> Result<(), BodyError> {
        let Upload::Sending(writer) = &mut self.upload else { return Ok(()) };
        let sent = match writer.poll_send(cx, &mut self.io.stream, body) {
            Poll::Ready(Ok(())) => writer.poll_flush(cx, &mut self.io.stream).map_err(SendBodyError::Peer),
            unfinished => unfinished,
        };
        match sent {
            Poll::Pending => {}
            Poll::Ready(Ok(())) => self.upload = Upload::Sent,
            Poll::Ready(Err(error)) => {
                self.upload = Upload::Stopped;
                match error {
                    SendBodyError::Body(error) => return Err(error),
                    SendBodyError::Peer(error) => debug!("the app takes no more of a request: {error}"),
                }
            }
        }
        Ok(())
    }

    /// Goes on with a request whose response has begun. Ready once no more of it will be written.
    fn poll_late_upload(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BodyError>> {
        let mut body = std::mem::take(&mut self.late_body);
        self.poll_upload(cx, &mut body)?;
        if !self.is_uploading() {
            return Poll::Ready(Ok(()));
        }
        self.late_body = body;
        Poll::Pending
    }

    pub(super) fn is_uploading(&self) -> bool {
        matches!(self.upload, Upload::Sending(_))
    }

    /// Resolves when the rest of the request has been written, or cannot be.
    pub(super) async fn finish_upload(&mut self) {
        let socket = self.io.stream.clone();
        tokio::select! {
            biased;
            sent = poll_fn(|cx| self.poll_late_upload(cx)) => {
                sent.unwrap_or_else(|error| debug!("a request body broke off after its response: {error}"));
            }
            () = socket.hung_up() => {}
        }
    }

    /// Only if both messages ended where their framing said, with no byte left over.
    pub(super) fn is_reusable(&self) -> bool {
        let has_ended = matches!(self.upload, Upload::Sent) && self.download.decoder.is_end();
        has_ended && self.persistence == Persistence::KeepAlive && self.io.unread.is_empty()
    }
}

/// The response's.
impl Body for H1Connection {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame>, BodyError>> {
        self.drive(cx);
        self.download.poll_frame(cx, &mut self.io)
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        if self.is_uploading()
            && let Poll::Ready(Err(error)) = self.poll_late_upload(cx)
        {
            // The app has to learn that no more will come. It may still finish its response.
            debug!("a request body broke off after its response had begun: {error}");
            self.io.stream.close_sending_side().unwrap_or_else(|error| debug!("cannot tell the app so: {error}"));
        }
    }

    fn is_end(&self) -> bool {
        self.download.decoder.is_end()
    }

    fn length(&self) -> Option<u64> {
        self.download.decoder.length()
    }
}
