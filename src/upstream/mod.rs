//! The app's side: replicas, their connections, and who gets to use them when.

pub mod admission;
mod body;
mod connect;
mod http1;
mod http2;
mod ids;
mod lease;
mod pool;
mod replica;
mod router;
mod send;
pub mod split;
mod upload;

pub use admission::{Class, HoldClock, Intake, Limits, Queueing, Refusal, Route};
pub use body::{Request, RequestBody};
pub use connect::ConnectError;
pub use http1::H1Connection;
pub use ids::{ReplicaNumber, RevisionId};
pub use lease::Lease;
pub use replica::{Membership, Protocol, Replica, UpstreamSettings};
pub use router::{Arrival, Receiving, Router, Slot, Waiter};
pub use send::{Interim, SendError};
pub use split::{Affinity, Target};
pub use upload::{UploadFault, UploadProgress};
