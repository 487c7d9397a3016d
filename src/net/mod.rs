//! Sockets: listening, dialling, TLS, and the budget of descriptors.

mod address;
mod buffered;
mod descriptors;
mod dial;
mod listen;
mod peer;
mod socket;
pub mod tls;

pub use address::{AppAddress, ListenAddress, is_loopback_name, loopbacks};
pub use buffered::Buffered;
pub use descriptors::{Descriptor, Descriptors};
pub use dial::{DialError, Dialer};
pub use listen::{adopt, is_shared, is_taken, listen, listen_everywhere};
pub use peer::{InUse, Peer};
pub use socket::{KEEP_ALIVE, Socket, is_closed_by_peer, keep_alive};
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection of any kind: TCP, TLS, or a test's pipe. Boxing it keeps one copy of the servers in the binary.
pub type Stream = Box<dyn Io>;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
