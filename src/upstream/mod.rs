//! The app's side: replicas, their connections, and who gets to use them when.

pub mod admission;
mod body;
mod endpoint;
mod head_copy;
pub mod head_guard;
mod http1;
mod http2;
mod pool;
mod revision_id;
mod router;

pub use admission::{Class, HoldClock, Intake, Limits, Queueing, Refusal, Route};
pub use body::RequestBody;
pub use endpoint::{HeaderCase, Protocol, Replica, Settings};
pub use http1::upgraded;
pub use pool::{ConnectError, Lease, Repeat, SendError};
pub use revision_id::RevisionId;
pub use router::{Arrival, Router, Slot, Waiter};
