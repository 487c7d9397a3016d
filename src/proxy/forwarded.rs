//! `Forwarded` (RFC 7239), built from the `X-Forwarded-*` headers that an ingress has set.

use std::net::Ipv6Addr;

use crate::message::{
    Headers,
    names::{X_FORWARDED_FOR, X_FORWARDED_HOST, X_FORWARDED_PROTO},
};

/// For a client that came to anteroom directly.
pub fn first_hop(client: &str, scheme: &str) -> Vec<u8> {
    let mut value = Vec::new();
    push_node(&mut value, client.as_bytes());
    push_pair(&mut value, ";proto=", scheme.as_bytes());
    value
}

pub fn build(headers: &Headers) -> Option<Vec<u8>> {
    let mut clients = headers.items(X_FORWARDED_FOR);
    let first = |name| headers.get(name).filter(|value| !value.is_empty());
    let mut value = Vec::with_capacity(128);
    if let Some(client) = clients.next() {
        push_node(&mut value, client);
    }
    for (key, text) in [("host=", first(X_FORWARDED_HOST)), ("proto=", first(X_FORWARDED_PROTO))] {
        if let Some(text) = text {
            if !value.is_empty() {
                value.push(b';');
            }
            push_pair(&mut value, key, text);
        }
    }
    for client in clients {
        value.extend_from_slice(b", ");
        push_node(&mut value, client);
    }
    (!value.is_empty()).then_some(value)
}

fn push_node(value: &mut Vec<u8>, node: &[u8]) {
    if node.contains(&b':') && str::from_utf8(node).is_ok_and(|node| node.parse::<Ipv6Addr>().is_ok()) {
        push_pair(value, "for=", &[b"[", node, b"]"].concat());
    } else {
        push_pair(value, "for=", node);
    }
}

/// Quotes anything but a token, so that a client's text cannot add a pair of its own.
fn push_pair(value: &mut Vec<u8>, key: &str, text: &[u8]) {
    value.extend_from_slice(key.as_bytes());
    if text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte)) {
        return value.extend_from_slice(text);
    }
    value.push(b'"');
    for &byte in text {
        if matches!(byte, b'"' | b'\\') {
            value.push(b'\\');
        }
        value.push(byte);
    }
    value.push(b'"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_cases_match_knative_and_odd_ones_follow_the_rfc() {
        let cases: &[(&[&str], &str, &str, Option<&str>)] = &[
            (&[], "", "", None),
            (&["1.2.3.4"], "", "", Some("for=1.2.3.4")),
            (&[], "h", "http", Some("host=h;proto=http")),
            (&[], "", "https", Some("proto=https")),
            (
                &["1.2.3.4, 2001:db8::1", "5.6.7.8"],
                "h.test:8443",
                "https",
                Some(r#"for=1.2.3.4;host="h.test:8443";proto=https, for="[2001:db8::1]", for=5.6.7.8"#),
            ),
            (&["1.2.3.4:55, [::1]:2"], "", "", Some(r#"for="1.2.3.4:55", for="[::1]:2""#)),
            (&[], r#"a";for=b\"#, "", Some(r#"host="a\";for=b\\""#)),
        ];
        for (clients, host, proto, expected) in cases {
            let lines = clients.iter().map(|line| (X_FORWARDED_FOR, line));
            let lines = lines.chain([(X_FORWARDED_HOST, host), (X_FORWARDED_PROTO, proto)]);
            let headers = lines.collect();
            assert_eq!(build(&headers).as_ref().map(|value| str::from_utf8(value).unwrap()), *expected);
        }
    }
}
