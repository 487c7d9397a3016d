//! Request targets that servers commonly take and hyper refuses or cuts, such as `/?filter={"a":1}` from `curl -g`.

/// The bytes with the target of their first line percent-encoded where needed, or `None` if it needs nothing or has
/// not come whole.
pub fn escape(head: &[u8]) -> Option<Vec<u8>> {
    let start = head.iter().position(|&byte| byte <= b' ').filter(|&end| head[end] == b' ')? + 1;
    let end = head[start..].iter().position(|&byte| byte <= b' ').map(|length| start + length)?;
    let target = &head[start..end];
    if !target.iter().any(|byte| matches!(byte, b'"' | b'#' | b'<' | b'>' | b'`' | 0x80..)) {
        return None;
    }
    let (mut escaped, mut in_query) = (head[..start].to_vec(), false);
    for chunk in target.utf8_chunks() {
        let valid = chunk.valid().bytes().map(|byte| {
            in_query |= byte == b'?';
            (byte, matches!((byte, in_query), (b'#' | b'<' | b'>', _) | (b'"', true) | (b'`', false)))
        });
        for (byte, is_refused) in valid.chain(chunk.invalid().iter().map(|&byte| (byte, true))) {
            if is_refused {
                escaped.extend_from_slice(percent_encoding::percent_encode_byte(byte).as_bytes());
            } else {
                escaped.push(byte);
            }
        }
    }
    escaped.extend_from_slice(&head[end..]);
    Some(escaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_hyper_would_refuse_is_escaped() {
        let escaped = escape(b"GET /\"`<%2F\xc3\xa9\xe9?q={\"a\":`1`}>0#b HTTP/1.1\r\nX: <\r\n").unwrap();
        assert_eq!(escaped, "GET /\"%60%3C%2Fé%E9?q={%22a%22:`1`}%3E0%23b HTTP/1.1\r\nX: <\r\n".as_bytes());
        assert_eq!(escape(&escaped).unwrap(), escaped);
        assert_eq!(escape(b"GET /plain?a=1 HTTP/1.1\r\nX: <\r\n"), None);
    }
}
