//! The head and the body of a message, in the one form that both protocols and both hops share.

mod body;
mod head;
mod headers;
mod http2;
mod name;
pub mod names;

pub use body::{Body, BodyError, Frame};
pub use head::{RequestHead, ResponseHead};
pub use headers::{Headers, list_items};
pub use name::{HeaderCase, Name};

/// Bytes in a request or response head, and in a set of trailers.
pub const MAX_HEAD_BYTES: usize = 256 * 1024;
/// In a request, and in an HTTP/1 response.
pub const MAX_HEADERS: usize = 512;
/// The longest that `http::Uri` can hold, and so that can go on as HTTP/2. It also bounds a header's name.
pub const MAX_TARGET_BYTES: usize = u16::MAX as usize - 1;
/// No real one comes near it, and a method is copied without being counted.
pub const MAX_METHOD_BYTES: usize = 256;
