//! Listening, dialling and TLS; bodies, and the budgets of descriptors and memory.

mod address;
pub mod body;
pub mod budget;
pub mod client;
mod descriptors;
mod dial;
pub mod grpc;
pub mod http2;
mod listen;
pub mod protocol;
mod socket;
pub mod tls;

use std::time::Duration;

pub use address::{AppAddress, ListenAddress, is_loopback_name};
pub use descriptors::{Descriptor, Descriptors};
pub use dial::{DialError, Dialer, loopbacks};
pub use listen::{adopt, is_taken, listen, listen_everywhere};
pub use socket::{Socket, is_closed_by_peer, keep_alive};
use tokio::io::{AsyncRead, AsyncWrite};

/// The idle time before a TCP keep-alive probe, and between two of them. It is Go's, and finds a dead peer in 2.5 minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// A connection of any kind: TCP, TLS, or a test's pipe. Boxing it keeps one copy of hyper in the binary.
pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
