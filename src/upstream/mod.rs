//! The app's side: replicas, their connections, and who gets to use them when.

pub mod admission;
mod link;
mod pool;
mod replica;
mod router;
mod upload;

pub use admission::{Class, HoldClock, Intake, Limits, Refusal, Route};
pub use pool::{HeaderCase, Lease, SendError};
pub use replica::Replica;
pub use router::{Arrival, Router, Slot, Waiter};
pub use upload::{Progress, Upload};

// The protocol limits below hold on both hops.

/// Bytes in a request or response head, and in a set of trailers.
pub const MOST_HEAD_BYTES: usize = 256 * 1024;
pub const MOST_HEADERS: usize = 512;
/// HTTP/2 streams on one connection; Knative's number.
pub const MOST_STREAMS: u32 = 250;
pub const STREAM_WINDOW: u32 = 256 * 1024;
/// Room for every stream's window, so that streams which nobody reads cannot starve the rest.
pub const CONNECTION_WINDOW: u32 = MOST_STREAMS * STREAM_WINDOW;
