//! A request's way to the app and back.
//!
//! `server` turns each request into a [`ProxyRequest`]. Optional [`Stage`]s may answer or annotate it. `service` then
//! has it buffered and admitted, sends it by the rule in `retry`, and responds with a `body` or a `tunnel`.

pub mod access_log;
mod answer;
mod app_body;
mod body;
mod buffer;
mod cancel;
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
mod stall;
mod state;
mod sticky;
mod streams;
mod trust;
mod tunnel;

pub use body::{ProxyResponse, ResponseBody};
pub use buffer::{BufferMode, BufferSettings, Buffers, StreamPrefix};
pub use cancel::OnDisconnect;
pub use deadline::{Alarm, Timeout, Timeouts};
pub use error::ProxyError;
pub use exchange::{Exchange, Observer, ProxyRequest, Record, RequestLimits};
pub use locality::looks_local;
pub use page::{AwaitEdit, Diagnose, Diagnosis, OutputSource, Pages, Serving, Subject};
pub use response::{document, not_found, plain_text};
pub use service::{BypassPath, Proxy, ProxySettings};
pub use stage::{Handler, ResponseFuture, Stage, StageLayer, Step, handler, one_route};
pub use stall::{DEFAULT_STALL_TIMEOUT, DEFAULT_STOP_TIMEOUT, StallTimeouts, StallWatch};
pub use state::{Progress, RequestState};
pub use sticky::StickyCookie;
pub use trust::{TrustedProxies, TrustedProxy};
pub use tunnel::Tunnel;
