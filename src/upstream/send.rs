//! What sending a request can bring other than its final response, in either protocol.

use crate::message::ResponseHead;

/// Takes the 1xx responses that come before the final one.
pub trait Interim: Sync {
    fn pass_on(&self, head: ResponseHead);
}

pub enum SendError {
    /// No byte was written, and the request is as it was.
    Unsent(anyhow::Error),
    /// The app says that it did not process the request, which is as it was.
    Refused(anyhow::Error),
    /// Like `Refused`, but more of the body has gone out than was kept.
    RefusedLate(anyhow::Error),
    /// The app may have seen the request, and has reset its stream.
    Reset(anyhow::Error),
    Malformed(anyhow::Error),
    /// The app has answered with a TLS alert.
    Tls(anyhow::Error),
    /// The request came in HTTP/1, and HTTP/2 cannot carry it.
    Unfit(anyhow::Error),
    /// The connection or the request body failed. The head is as it was.
    Broken(anyhow::Error),
}
