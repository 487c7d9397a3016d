//! Keeping hyper's leniency away from framing. No I/O.
//!
//! hyper drops any line of a response head that is not a valid header, and does not say so. If that line was meant as
//! the length or the transfer coding, the body would be read wrongly and passed on as if it were right.

use crate::net::tls;

const FRAMING_HEADERS: [&[u8]; 2] = [b"content-length", b"transfer-encoding"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeadError {
    #[error("a malformed line names the body's length or coding")]
    MalformedFraming,
    #[error("the answer is a TLS record")]
    Tls,
}

/// Follows one response, from its first byte to the end of its final head.
#[derive(Default)]
pub struct HeadGuard {
    place: Place,
    /// hyper's limit on a head bounds it.
    partial_line: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    StatusLine,
    InformationalHeaders,
    FinalHeaders,
    Body,
}

impl HeadGuard {
    pub fn inspect(&mut self, mut bytes: &[u8]) -> Result<(), HeadError> {
        if self.place == Place::StatusLine && self.partial_line.is_empty() && tls::is_record(bytes) {
            return Err(HeadError::Tls);
        }
        while self.place != Place::Body {
            let Some(end) = memchr::memchr(b'\n', bytes) else {
                self.partial_line.extend_from_slice(bytes);
                break;
            };
            let piece;
            (piece, bytes) = bytes.split_at(end + 1);
            if self.partial_line.is_empty() {
                self.line(piece)?;
            } else {
                let start = std::mem::take(&mut self.partial_line);
                self.line(&[&start, piece].concat())?;
            }
        }
        Ok(())
    }

    fn line(&mut self, line: &[u8]) -> Result<(), HeadError> {
        self.place = match (self.place, matches!(line, b"\r\n" | b"\n")) {
            (Place::StatusLine, false) => match line.get("HTTP/1.1 ".len()..) {
                Some(status @ [b'1', ..]) if !status.starts_with(b"101") => Place::InformationalHeaders,
                _ => Place::FinalHeaders,
            },
            (Place::FinalHeaders, true) => Place::Body,
            (_, true) => Place::StatusLine,
            _ if is_malformed_framing(line) || hides_framing(line) => return Err(HeadError::MalformedFraming),
            (place, false) => place,
        };
        Ok(())
    }
}

fn is_malformed_framing(line: &[u8]) -> bool {
    let text = &line[line.iter().take_while(|byte| !byte.is_ascii_graphic()).count()..];
    FRAMING_HEADERS.iter().any(|name| match text.split_at_checked(name.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(name) => {
            let is_another_name = rest.first().is_some_and(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            let is_valid = |byte: &u8| !byte.is_ascii_control() || matches!(byte, b'\t' | b'\r' | b'\n');
            let is_regular =
                text.len() == line.len() && rest.trim_ascii_start().starts_with(b":") && rest.iter().all(is_valid);
            !is_another_name && !is_regular
        }
        _ => false,
    })
}

/// A stray text with no line end takes the next header into its own line, which is then dropped.
fn hides_framing(line: &[u8]) -> bool {
    let name = line.split(|&byte| byte == b':').next().unwrap_or_default().trim_ascii_end();
    let has = |framing: &&[u8]| {
        let mut places = line.windows(framing.len() + 1);
        places.any(|it| it.strip_suffix(b":").is_some_and(|it| it.eq_ignore_ascii_case(framing)))
    };
    name.contains(&b' ') && FRAMING_HEADERS.iter().any(has)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_malformed_framing_line_of_the_head_is_refused_however_it_is_split() {
        for (lines, is_refused) in [
            ("Script Notice: undefined index\r\nContent-Length : 2", false),
            ("Content-Length-Hint \x01", false),
            ("Content-Length: 16\r\n\r\nContent-Length 2", false),
            ("X-Note: no Content-Length: here", false),
            ("Content-Length 2", true),
            ("Notice in x.phpTransfer-Encoding: chunked", true),
            ("Script Notice: undefinedContent-Length: 2", true),
            (" Content-Length: 2", true),
            ("transfer-encoding: chunked\x7f", true),
            ("Transfer-Encoding\x0b: chunked", true),
        ] {
            let response = format!("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\n{lines}\r\n\r\n");
            for size in [1, 7, 1000] {
                let mut guard = HeadGuard::default();
                let result = response.as_bytes().chunks(size).try_for_each(|piece| guard.inspect(piece));
                assert_eq!(result.is_err(), is_refused, "{lines:?}");
            }
        }
    }
}
