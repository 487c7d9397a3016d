//! The app's side: replicas, their connections, and who gets to use them when.

pub mod admission;
mod body;
mod endpoint;
mod link;
mod pool;
mod router;

pub use admission::{Class, HoldClock, Intake, Limits, Refusal, Route};
pub use body::{Progress, RequestBody};
pub use endpoint::Replica;
pub use pool::{HeaderCase, Lease, SendError};
pub use router::{Arrival, Router, Slot, Waiter};

// The protocol limits below hold on both hops.

pub use crate::net::protocol::{MAX_HEAD_BYTES, MAX_HEADERS};
/// HTTP/2 streams on one connection; Knative's number.
pub const MAX_STREAMS: u32 = 250;
pub const STREAM_WINDOW: u32 = 256 * 1024;
/// Room for every stream's window, so that streams which nobody reads cannot starve the rest.
pub const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
