//! Listening, dialling and TLS.

mod address;
pub mod client;
mod descriptors;
mod dial;
pub mod grpc;
mod listen;
mod outbox;
pub mod protocol;
mod socket;
pub mod tls;

pub use address::{AppAddress, ListenAddress, is_loopback_name};
pub use descriptors::{Descriptor, Descriptors};
pub use dial::{DialError, Dialer, loopbacks};
pub use listen::{listen, listen_everywhere};
pub use outbox::send_in_batches;
pub use socket::Socket;
use tokio::io::{AsyncRead, AsyncWrite};

/// The idle time before a TCP keep-alive probe, and between two of them. It is Go's, and finds a dead peer in 2.5 minutes.
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(15);

/// A connection, with or without TLS. Boxing it keeps one copy of hyper in the binary.
pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
