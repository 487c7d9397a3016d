//! Bodies in and out of a connection, in either protocol. Both hops use these.

pub mod http1;
pub mod http2;

use crate::message::BodyError;

#[derive(Debug, thiserror::Error)]
pub enum SendBodyError<E> {
    /// The message is unfinished, and the caller has to make sure that it cannot look complete.
    #[error("the body broke off: {0}")]
    Body(BodyError),
    #[error("the peer took no more: {0}")]
    Peer(#[from] E),
}
