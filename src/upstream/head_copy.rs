//! A request's head, kept in case it has to be sent again.
//!
//! Nearly every GET needs one, and nearly none is ever used. So the headers are kept as text in a buffer that the
//! connection reuses, since a clone of their map costs a twelfth of a request's instructions.

use http::{HeaderName, HeaderValue, Request};

#[derive(Default)]
pub struct HeadCopy {
    /// Each name and each value ends with a line feed, which neither can hold.
    headers: Vec<u8>,
}

impl HeadCopy {
    /// Returns the rest of the head, for `restore` to complete.
    pub fn save<B: Default>(&mut self, request: &Request<B>) -> Request<B> {
        self.headers.clear();
        for (name, value) in request.headers() {
            for text in [name.as_str().as_bytes(), value.as_bytes()] {
                self.headers.extend_from_slice(text);
                self.headers.push(b'\n');
            }
        }
        without_headers(request)
    }

    pub fn restore<B>(&self, request: &mut Request<B>) -> http::Result<()> {
        let mut lines = self.headers.split(|&byte| byte == b'\n');
        while let (Some(name), Some(value)) = (lines.next(), lines.next()) {
            request.headers_mut().try_append(HeaderName::from_bytes(name)?, HeaderValue::from_bytes(value)?)?;
        }
        Ok(())
    }

    /// An idle connection does not keep the room that one huge head needed.
    pub fn clear(&mut self) {
        self.headers.clear();
        self.headers.shrink_to(4096);
    }
}

pub fn without_headers<A, B: Default>(request: &Request<A>) -> Request<B> {
    let mut copy = Request::default();
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_restored_head_equals_the_saved_one() {
        let mut copy = HeadCopy::default();
        copy.save(&Request::get("/earlier").header("stale", "1").body(()).unwrap());
        let request = Request::delete("/a?b").header("x", "").header("y", &b"\xff: \t"[..]).header("x", "2");
        let request = request.extension(7_u8).body(()).unwrap();
        let mut restored = copy.save(&request);
        copy.restore(&mut restored).unwrap();
        assert_eq!((format!("{restored:?}"), restored.extensions().get()), (format!("{request:?}"), Some(&7_u8)));
    }
}
