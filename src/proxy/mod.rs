//! The client's side, and a request's way to the app and back.
//!
//! `server` accepts connections and turns each request into a [`ProxyRequest`]. Optional [`Stage`]s may answer or annotate it.
//! [`Proxy`] then waits for a slot (`wait`), sends it (`send`) and streams the response back (`download`, `tunnel`).

mod body;
mod deadline;
mod download;
pub mod drain;
mod error;
mod exchange;
pub mod forwarded;
pub mod headers;
mod lane;
mod locality;
mod names;
mod page;
mod retry;
pub mod server;
mod service;
mod stage;
mod tunnel;
mod wait;

pub use body::{ProxyResponse, document, not_found, plain_text};
pub use deadline::Timeouts;
pub use error::ProxyError;
pub use exchange::{Exchange, Observer, ProxyRequest, Record};
pub use locality::looks_local;
pub use names::Names;
pub use page::{Diagnose, Diagnosis, OutputSource, Pages};
pub use service::{OnDisconnect, Proxy, Settings};
pub use stage::{Handler, ResponseFuture, Stage, StageLayer, Step, handler, one_route};
