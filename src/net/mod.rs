//! Listening, dialling and TLS.

mod address;
pub mod client;
mod descriptors;
mod dial;
pub mod grpc;
mod listen;
mod outbox;
mod socket;
pub mod tls;

pub use address::{AppAddress, ListenAddress, is_loopback_name};
pub use descriptors::{Descriptor, Descriptors};
pub use dial::{DialError, Dialer, loopbacks};
pub use listen::{listen, listen_everywhere};
pub use outbox::send_in_batches;
pub use socket::Socket;
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection, with or without TLS. Boxing it keeps one copy of hyper in the binary.
pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
