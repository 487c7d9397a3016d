//! Writing a head and framing its body. The framing follows from the body's known length alone, never from a header.

use std::{collections::HashSet, io::Write};

use http::{Method, StatusCode, Version};

use super::{Error, Framing};
use crate::message::{
    HeaderCase, Headers, RequestHead, ResponseHead,
    names::{CONNECTION, TRAILER, TRANSFER_ENCODING},
};

/// Whether a connection may carry another exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    KeepAlive,
    Close,
}

/// What a request says of how it may be answered.
pub struct Client {
    pub method: Method,
    pub version: Version,
    pub persistence: Persistence,
    pub takes_trailers: bool,
}

pub struct Encoder {
    /// A length counts down.
    framing: Framing,
    /// The names in `Trailer`, with commas between them. Other trailers are dropped.
    announced: Box<[u8]>,
}

impl Encoder {
    /// Always in HTTP/1.1. It can be done again to the same head, for another attempt.
    pub fn request(head: &mut RequestHead, length: Option<u64>, case: HeaderCase, output: &mut Vec<u8>) -> Self {
        head.set_length(length);
        let encoder = Self::frame(&mut head.headers, length.map_or(Framing::Chunked, Framing::Length));
        output.extend_from_slice(head.method.as_str().as_bytes());
        output.push(b' ');
        output.extend_from_slice(head.path_and_query());
        output.extend_from_slice(b" HTTP/1.1\r\n");
        write_headers(&mut head.headers, head.version, case, output);
        encoder
    }

    /// A response that only the close can end takes away the client's persistence.
    pub fn response(
        head: &mut ResponseHead,
        length: Option<u64>,
        client: &mut Client,
        case: HeaderCase,
        output: &mut Vec<u8>,
    ) -> Self {
        let is_http10 = client.version == Version::HTTP_10;
        let framing = match length {
            _ if !head.has_body(&client.method) => Framing::Length(0),
            Some(length) => Framing::Length(length),
            None if is_http10 => Framing::UntilClose,
            None => Framing::Chunked,
        };
        head.set_length(length, &client.method);
        let mut encoder = Self::frame(&mut head.headers, framing);
        if !client.takes_trailers {
            encoder.announced = Box::default();
        }
        if framing == Framing::UntilClose {
            client.persistence = Persistence::Close;
        }
        // Each version has its default, which goes without saying.
        match client.persistence {
            _ if head.status.is_informational() => {}
            Persistence::Close if !is_http10 => head.headers.append(CONNECTION, b"close"),
            Persistence::KeepAlive if is_http10 => head.headers.append(CONNECTION, b"keep-alive"),
            Persistence::Close | Persistence::KeepAlive => {}
        }
        if !head.is_interim() {
            head.headers.add_date();
        }
        write_status_line(client.version, head.status, head.reason(), output);
        write_headers(&mut head.headers, head.version, case, output);
        encoder
    }

    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// Writes what goes before this many bytes of data, and returns what goes after them.
    pub fn data(&mut self, length: usize, output: &mut Vec<u8>) -> Result<&'static [u8], Error> {
        match &mut self.framing {
            Framing::Length(left) => *left = left.checked_sub(length as u64).ok_or(Error::WrongLength)?,
            // An empty chunk would end the body.
            Framing::Chunked if length > 0 => {
                write!(output, "{length:x}\r\n").expect("a vector takes every write");
                return Ok(b"\r\n");
            }
            Framing::Chunked | Framing::UntilClose => {}
        }
        Ok(b"")
    }

    pub fn end(&mut self, trailers: Option<Headers>, output: &mut Vec<u8>) -> Result<(), Error> {
        match self.framing {
            Framing::Length(1..) => return Err(Error::WrongLength),
            Framing::Length(0) | Framing::UntilClose => {}
            Framing::Chunked => {
                output.extend_from_slice(b"0\r\n");
                let mut trailers = trailers.unwrap_or_default().into_trailers();
                if !trailers.is_empty() {
                    let announced: HashSet<_> = self.announced.split(|&byte| byte == b',').collect();
                    trailers.retain(|name| announced.contains(&name.to_ascii_lowercase()[..]));
                    trailers.respell(HeaderCase::Title);
                }
                trailers.write_to(output);
            }
        }
        Ok(())
    }

    pub fn held_bytes(&self) -> usize {
        self.announced.len()
    }

    fn frame(headers: &mut Headers, framing: Framing) -> Self {
        headers.remove(TRANSFER_ENCODING);
        if framing != Framing::Chunked {
            return Self { framing, announced: Box::default() };
        }
        headers.append(TRANSFER_ENCODING, b"chunked");
        let announced = headers.items(TRAILER).collect::<Vec<_>>().join(&b',').to_ascii_lowercase();
        Self { framing, announced: announced.into() }
    }
}

fn write_status_line(version: Version, status: StatusCode, reason: &[u8], output: &mut Vec<u8>) {
    output.extend_from_slice(if version == Version::HTTP_10 { b"HTTP/1.0 " } else { b"HTTP/1.1 " });
    output.extend_from_slice(status.as_str().as_bytes());
    output.push(b' ');
    output.extend_from_slice(reason);
    output.extend_from_slice(b"\r\n");
}

/// Names that came in HTTP/2 have no spelling to keep.
fn write_headers(headers: &mut Headers, came_in: Version, case: HeaderCase, output: &mut Vec<u8>) {
    headers.respell(if came_in == Version::HTTP_2 { HeaderCase::Title } else { case });
    headers.write_to(output);
}
