//! Following a body to its end.
//!
//! Inside chunks nothing is forgiven. A line ends with CRLF alone, since servers disagree on a bare line feed, and that is
//! how requests get smuggled. Extensions are checked and dropped.

use bytes::{Buf, Bytes};
use httparse::Status;

use super::{
    Error, Framing,
    partial::{Parsed, Partial},
};
use crate::message::{Frame, Headers, MAX_HEADERS};

/// A chunk's size with its extensions.
const MAX_SIZE_LINE_BYTES: u16 = 4096;

pub struct Decoder {
    state: State,
    /// Of the current size line.
    line_bytes: u16,
    trailers: Partial,
}

/// Each number is what is left of the body or of the chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Length(u64),
    UntilClose,
    SizeStart,
    Size(u64),
    AfterSize(u64),
    Extension(u64),
    SizeLineFeed(u64),
    Data(u64),
    DataReturn,
    DataLineFeed,
    Trailers,
    End,
    /// Nothing that follows can be told from a request.
    Failed,
}

impl Decoder {
    pub fn new(framing: Framing) -> Self {
        let state = match framing {
            Framing::Length(0) => State::End,
            Framing::Length(length) => State::Length(length),
            Framing::Chunked => State::SizeStart,
            Framing::UntilClose => State::UntilClose,
        };
        Self { state, line_bytes: 0, trailers: Partial::default() }
    }

    pub fn is_end(&self) -> bool {
        self.state == State::End
    }

    /// How many bytes are left, if that is known.
    pub fn length(&self) -> Option<u64> {
        match self.state {
            State::Length(left) => Some(left),
            State::End => Some(0),
            _ => None,
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.trailers.held_bytes()
    }

    /// Takes input until it has a frame, the body has ended, or the input is used up.
    pub fn decode(&mut self, input: &mut Bytes) -> Result<Option<Frame>, Error> {
        self.next_frame(input).inspect_err(|_| self.state = State::Failed)
    }

    /// The peer has closed its side.
    pub fn close(&mut self) -> Result<(), Error> {
        self.state = if matches!(self.state, State::UntilClose | State::End) { State::End } else { State::Failed };
        if self.is_end() { Ok(()) } else { Err(Error::WrongLength) }
    }

    fn next_frame(&mut self, input: &mut Bytes) -> Result<Option<Frame>, Error> {
        while let Some(&byte) = input.first() {
            let (data, next) = match self.state {
                State::End => break,
                State::UntilClose => (std::mem::take(input), State::UntilClose),
                State::Length(left) => take(input, left, State::Length, State::End),
                State::Data(left) => take(input, left, State::Data, State::DataReturn),
                State::Trailers => return self.trailers(input),
                _ => {
                    self.state = self.after(byte).ok_or(Error::MalformedChunk)?;
                    input.advance(1);
                    continue;
                }
            };
            self.state = next;
            return Ok(Some(Frame::Data(data)));
        }
        Ok(None)
    }

    /// RFC 9112, section 7.1.
    fn after(&mut self, byte: u8) -> Option<State> {
        self.line_bytes = if self.state == State::SizeStart { 1 } else { self.line_bytes + 1 };
        let digit = char::from(byte).to_digit(16).map(u64::from);
        Some(match (self.state, byte) {
            (State::DataReturn, b'\r') => State::DataLineFeed,
            (State::DataLineFeed, b'\n') => State::SizeStart,
            _ if self.line_bytes > MAX_SIZE_LINE_BYTES => return None,
            (State::SizeStart, _) => State::Size(digit?),
            (State::Size(size) | State::AfterSize(size), b' ' | b'\t') => State::AfterSize(size),
            (State::Size(size) | State::AfterSize(size), b';') => State::Extension(size),
            (State::Size(size) | State::AfterSize(size) | State::Extension(size), b'\r') => State::SizeLineFeed(size),
            (State::Size(size), _) => State::Size(size.checked_mul(16)? + digit?),
            (State::Extension(size), _) if byte == b'\t' || !byte.is_ascii_control() => State::Extension(size),
            (State::SizeLineFeed(0), b'\n') => State::Trailers,
            (State::SizeLineFeed(size), b'\n') => State::Data(size),
            _ => return None,
        })
    }

    fn trailers(&mut self, input: &mut Bytes) -> Result<Option<Frame>, Error> {
        let mut rest = &input[..];
        let trailers = self.trailers.read(&mut rest, parse_trailers).map_err(|_| Error::MalformedChunk)?;
        input.advance(input.len() - rest.len());
        let Some(trailers) = trailers else { return Ok(None) };
        self.state = State::End;
        Ok((!trailers.is_empty()).then(|| Frame::Trailers(Box::new(trailers))))
    }
}

fn take(input: &mut Bytes, left: u64, more: fn(u64) -> State, done: State) -> (Bytes, State) {
    let data = input.split_to(usize::try_from(left).unwrap_or(usize::MAX).min(input.len()));
    let left = left - data.len() as u64;
    (data, if left == 0 { done } else { more(left) })
}

fn parse_trailers(bytes: &[u8]) -> Parsed<Headers> {
    if bytes.starts_with(b"\r\n") {
        return Ok(Some((Headers::default(), 2)));
    }
    let mut found = vec![httparse::EMPTY_HEADER; MAX_HEADERS];
    let Status::Complete((length, found)) = httparse::parse_headers(bytes, &mut found)? else { return Ok(None) };
    let bytes = &bytes[..length];
    if memchr::memchr_iter(b'\n', bytes).any(|end| !bytes[..end].ends_with(b"\r")) {
        return Err(Error::MalformedChunk);
    }
    Ok(Some((Headers::parsed(bytes, found, false).into_trailers(), length)))
}
