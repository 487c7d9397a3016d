//! The client's side, and a request's way to the app and back.
//!
//! `server` accepts connections and turns each request into a [`Call`]. Optional [`Stage`]s may answer or annotate it.
//! [`Proxy`] then waits for a slot (`wait`), sends it (`send`) and streams the response back (`download`, `tunnel`).

mod download;
pub mod drain;
mod exchange;
mod failure;
mod forward;
pub mod forwarded;
pub mod headers;
mod lane;
mod locality;
mod names;
mod page;
mod reply;
mod send;
pub mod server;
mod stage;
mod timeouts;
mod tunnel;
mod wait;

pub use exchange::{Call, Exchange, Observer, Record};
pub use failure::Failure;
pub use forward::{OnDisconnect, Proxy, Settings};
pub use locality::looks_local;
pub use names::Names;
pub use page::{Diagnose, Diagnosis, OutputSource, Pages};
pub use reply::{Reply, document, not_found, plain_text};
pub use stage::{Answering, Handler, Stage, StageLayer, Step, handler, one_route};
pub use timeouts::Timeouts;
