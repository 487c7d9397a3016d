//! A request's way to the app and back.
//!
//! `server` turns each request into a [`ProxyRequest`]. Optional [`Stage`]s may answer or annotate it. `service` then
//! admits it, sends it by the rule in `retry`, and responds with a `body` or a `tunnel`.

pub mod access_log;
mod body;
mod deadline;
pub mod drain;
mod error;
mod exchange;
pub mod forwarded;
pub mod headers;
mod locality;
mod page;
mod response;
mod retry;
mod service;
mod stage;
mod state;
mod trust;
mod tunnel;

pub use body::{ProxyResponse, ResponseBody};
pub use deadline::{Alarm, Timeouts};
pub use error::ProxyError;
pub use exchange::{Exchange, Observer, ProxyRequest, Record};
pub use locality::looks_local;
pub use page::{AwaitEdit, Diagnose, Diagnosis, OutputSource, Pages, Serving, Subject};
pub use response::{document, not_found, plain_text};
pub use service::{BypassPath, OnDisconnect, Proxy, ProxySettings};
pub use stage::{Handler, ResponseFuture, Stage, StageLayer, Step, handler, one_route};
pub use state::{Progress, RequestState};
pub use trust::{TrustedProxies, TrustedProxy};
pub use tunnel::Tunnel;
