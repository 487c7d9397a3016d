//! The codec against hyper, for the property tests and the fuzzer.
//!
//! Whatever the codec forwards, hyper has to read as the same messages, however the input was split. And where both
//! accept the input itself, they have to agree on where its requests end.

use std::{
    convert::Infallible,
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, duplex, join, sink};

use super::{Client, Decoder, Encoder, Framing, Opening, Persistence, RequestParser, ResponseParser};
use crate::message::{Frame, HeaderCase, Headers, MAX_HEADERS};

/// hyper's own limit on trailers, and more than the fuzzer's inputs have.
const MAX_INPUT_BYTES: usize = 8 * 1024;
/// Far more than hyper needs for so little input.
const MAX_POLLS: usize = 100_000;
/// This response follows all others, and is misread if the one before was not framed exactly.
const LAST_RESPONSE: &[u8] = b"HTTP/1.1 299 Last\r\nContent-Length: 1\r\n\r\n.";

/// A message that was read to its end.
#[derive(Debug, PartialEq)]
pub struct Message {
    /// The method and the target, or the status.
    pub start: String,
    headers: HeaderMap,
    pub body: Vec<u8>,
}

/// What came of a peer's bytes.
#[derive(Default)]
pub struct Relayed {
    pub messages: Vec<Message>,
    /// For each message, the last of which may be unfinished.
    forwarded: Vec<Vec<u8>>,
}

/// The input as a socket might deliver it.
struct Reads<'a> {
    rest: &'a [u8],
    sizes: std::iter::Cycle<std::slice::Iter<'a, usize>>,
    unread: Bytes,
}

impl<'a> Reads<'a> {
    fn new(input: &'a [u8], sizes: &'a [usize]) -> Self {
        Self { rest: input, sizes: sizes.iter().cycle(), unread: Bytes::new() }
    }

    /// False at the end of the input.
    fn fill(&mut self) -> bool {
        if self.unread.is_empty() {
            let size = self.sizes.next().map_or(usize::MAX, |&size| size.max(1)).min(self.rest.len());
            self.unread = self.rest.copy_to_bytes(size);
        }
        !self.unread.is_empty()
    }

    fn head<T>(&mut self, mut read: impl FnMut(&mut &[u8]) -> Result<Option<T>, super::Error>) -> Option<T> {
        while self.fill() {
            let mut input = &self.unread[..];
            let head = read(&mut input).ok()?;
            assert!(head.is_some() || input.is_empty(), "a parser has left input that it should have taken");
            self.unread.advance(self.unread.len() - input.len());
            if head.is_some() {
                return head;
            }
        }
        None
    }

    fn body(&mut self, mut decoder: Decoder, mut encoder: Encoder, output: &mut Vec<u8>) -> Option<Vec<u8>> {
        let mut body = Vec::new();
        let mut trailers = None;
        while !decoder.is_end() {
            if !self.fill() {
                decoder.close().ok()?;
                break;
            }
            match decoder.decode(&mut self.unread).ok()? {
                Some(Frame::Data(data)) => {
                    let after = encoder.data(data.len(), output).expect("the decoder keeps to the length");
                    output.extend([&data, after].concat());
                    body.extend(data);
                }
                Some(Frame::Trailers(found)) => trailers = Some(*found),
                None => {}
            }
        }
        encoder.end(trailers, output).expect("the decoder keeps to the length");
        Some(body)
    }
}

/// `sizes` are those of the reads, over and over. With none, the input comes whole.
pub fn relay_requests(input: &[u8], sizes: &[usize]) -> Relayed {
    let mut reads = Reads::new(input, sizes);
    let mut parser = RequestParser::default();
    let mut relayed = Relayed::default();
    while let Some(Opening::Request(mut parsed)) = reads.head(|input| parser.read(input)) {
        // hyper refuses or cuts some targets that are passed on as they are.
        let target = parsed.head.path_and_query();
        let Some(uri) = Uri::try_from(target).ok().filter(|_| !target.contains(&b'#')) else { break };
        let decoder = Decoder::new(parsed.framing);
        let head = &mut parsed.head;
        let mut output = Vec::new();
        head.headers.strip_hop_by_hop();
        let encoder = Encoder::request(head, decoder.length(), HeaderCase::AsReceived, &mut output);
        let body = reads.body(decoder, encoder, &mut output);
        relayed.forwarded.push(output);
        let Some(body) = body else { break };
        relayed.messages.push(Message { start: format!("{} {uri}", head.method), headers: map(&head.headers), body });
        if parsed.client.persistence == Persistence::Close {
            break;
        }
    }
    relayed
}

pub fn relay_responses(input: &[u8], sizes: &[usize], method: &Method) -> Relayed {
    let mut reads = Reads::new(input, sizes);
    let mut parser = ResponseParser::default();
    let mut relayed = Relayed::default();
    let mut output = Vec::new();
    while let Some(mut parsed) = reads.head(|input| parser.read(input, method)) {
        if parsed.head.status == StatusCode::SWITCHING_PROTOCOLS {
            break;
        }
        let persistence = Persistence::KeepAlive;
        let version = Version::HTTP_11;
        let mut client = Client { method: method.clone(), version, persistence, takes_trailers: true };
        let decoder = Decoder::new(parsed.framing);
        let head = &mut parsed.head;
        head.headers.strip_hop_by_hop();
        // Or two runs could differ by a second.
        head.headers.set(crate::message::names::DATE, b"then");
        let encoder = Encoder::response(head, decoder.length(), &mut client, HeaderCase::Title, &mut output);
        assert_ne!(encoder.framing(), Framing::UntilClose);
        if head.is_interim() {
            continue;
        }
        let body = reads.body(decoder, encoder, &mut output);
        relayed.forwarded.push(std::mem::take(&mut output));
        let Some(body) = body else { break };
        relayed.messages.push(Message { start: head.status.as_str().into(), headers: map(&head.headers), body });
        if parsed.persistence == Persistence::Close {
            break;
        }
    }
    relayed
}

fn map(headers: &Headers) -> HeaderMap {
    headers.to_map().expect("every header that is passed on is a valid one")
}

/// Panics where the codec and hyper disagree.
pub fn check(input: &[u8], sizes: &[usize]) {
    let input = &input[..input.len().min(MAX_INPUT_BYTES)];
    let requests = relay_requests(input, sizes);
    assert_eq!(requests.messages, relay_requests(input, &[]).messages, "the split has changed the requests");
    assert_eq!(requests.messages, hyper_requests(&requests.forwarded.concat()), "hyper reads other requests");
    for (ours, hypers) in requests.messages.iter().zip(hyper_requests(input)) {
        let method = |message: &Message| message.start.split(' ').next().map(str::to_owned);
        assert_eq!((method(ours), &ours.body), (method(&hypers), &hypers.body), "hyper frames the input otherwise");
    }
    for method in [Method::GET, Method::HEAD] {
        let Relayed { messages, mut forwarded } = relay_responses(input, sizes, &method);
        assert_eq!(messages, relay_responses(input, &[], &method).messages, "the split has changed the responses");
        let is_whole = forwarded.len() == messages.len();
        if is_whole {
            forwarded.push(LAST_RESPONSE.to_vec());
        }
        let mut hypers = hyper_responses(&forwarded, &method);
        let last = is_whole.then(|| hypers.pop().map(|last| last.start));
        assert_eq!((messages, last), (hypers, is_whole.then(|| Some("299".into()))), "hyper reads other responses");
    }
}

/// Nothing here waits for anything but the other half of the same future, so it needs no waker.
fn drive<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let mut cx = Context::from_waker(Waker::noop());
    let mut polls = std::iter::repeat_with(|| future.as_mut().poll(&mut cx)).take(MAX_POLLS);
    polls
        .find_map(|polled| if let Poll::Ready(output) = polled { Some(output) } else { None })
        .expect("hyper waits for more")
}

async fn message(start: String, headers: HeaderMap, body: Incoming) -> Option<Message> {
    Some(Message { start, headers, body: body.collect().await.ok()?.to_bytes().into() })
}

fn hyper_requests(input: &[u8]) -> Vec<Message> {
    let messages = Mutex::new(Vec::new());
    let keep = service_fn(async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let read = message(format!("{} {}", head.method, head.uri), head.headers, body).await;
        messages.lock().extend(read);
        // A success would make a tunnel of a CONNECT.
        let mut response = Response::new(Empty::<Bytes>::new());
        *response.status_mut() = StatusCode::NOT_FOUND;
        Ok::<_, Infallible>(response)
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.half_close(true).header_read_timeout(None).max_headers(2 * MAX_HEADERS);
    // How it ends shows in what it has read.
    let _ending = drive(builder.serve_connection(TokioIo::new(join(input, sink())), keep));
    messages.into_inner()
}

fn hyper_responses(responses: &[Vec<u8>], method: &Method) -> Vec<Message> {
    let (ours, mut theirs) = duplex(1 << 20);
    let mut messages = Vec::new();
    let mut builder = hyper::client::conn::http1::Builder::new();
    let handshake = builder.max_headers(2 * MAX_HEADERS).handshake(TokioIo::new(ours));
    let (mut sender, connection) = drive(handshake).expect("a handshake needs no bytes");
    let mut connection = pin!(connection.fuse());
    let asking = async {
        for (index, bytes) in responses.iter().enumerate() {
            sender.ready().await.ok()?;
            let mut request = Request::new(Empty::<Bytes>::new());
            *request.method_mut() = method.clone();
            let response = sender.send_request(request);
            // hyper refuses a response that comes before its request has gone.
            tokio::io::AsyncReadExt::read(&mut theirs, &mut [0; 256]).await.ok()?;
            theirs.write_all(bytes).await.ok()?;
            if index + 1 == responses.len() {
                theirs.shutdown().await.ok()?;
            }
            let (head, body) = response.await.ok()?.into_parts();
            messages.push(message(head.status.as_str().into(), head.headers, body).await?);
        }
        Some(())
    };
    {
        let mut asking = pin!(asking);
        drive(std::future::poll_fn(|cx| {
            let _ending = connection.as_mut().poll(cx);
            asking.as_mut().poll(cx)
        }));
    }
    messages
}
