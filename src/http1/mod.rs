//! HTTP/1 (RFC 9112) for both hops, with no I/O.
//!
//! Framing is the security boundary. `parse` decides each message's length once, `decode` follows the body to its end,
//! and `encode` writes the framing afresh, so that nothing a peer sent can move the end of a message for the next hop.

mod decode;
mod encode;
mod leniency;
#[cfg(any(test, feature = "internals"))]
pub mod oracle;
mod parse;
mod partial;
#[cfg(test)]
mod tests;

pub use decode::Decoder;
pub use encode::{Client, Encoder, Persistence};
pub use parse::{HTTP2_PREFACE, Opening, ParsedRequest, ParsedResponse, RequestParser, ResponseParser};

/// Where a body ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    /// Only a response can.
    UntilClose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the head is not valid HTTP")]
    Malformed,
    #[error("the head is too large")]
    TooLarge,
    #[error("the body's length is malformed or ambiguous")]
    AmbiguousLength,
    #[error("the transfer coding is not chunked")]
    UnsupportedCoding,
    #[error("a chunk or a trailer is malformed")]
    MalformedChunk,
    #[error("the body is shorter or longer than its framing says")]
    WrongLength,
}
