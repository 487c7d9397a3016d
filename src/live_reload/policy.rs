//! Getting the script past a page's `Content-Security-Policy`, with as little change to that as will do.

use crate::message::{Headers, Name};

const SECURITY_POLICY: Name = Name::new("Content-Security-Policy");
/// The first of these that a policy has is the one that counts.
const FOR_SCRIPTS: &[&str] = &["script-src-elem", "script-src", "default-src"];
const FOR_CONNECTIONS: &[&str] = &["connect-src", "default-src"];

fn policies(headers: &Headers) -> impl Iterator<Item = &str> {
    headers.all(SECURITY_POLICY).filter_map(|line| str::from_utf8(line).ok()).flat_map(|line| line.split(','))
}

fn sources<'a>(policy: &'a str, directives: &[&str]) -> Option<Vec<&'a str>> {
    directives.iter().find_map(|name| {
        let mut all = policy.split(';').map(str::split_whitespace);
        all.find_map(|mut words| words.next()?.eq_ignore_ascii_case(name).then(|| words.collect()))
    })
}

/// Only the characters of base64 pass, so a nonce is safe in an attribute.
fn as_nonce(source: &str) -> Option<&str> {
    let nonce = source.strip_prefix("'nonce-")?.strip_suffix('\'')?;
    nonce.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_=".contains(&byte)).then_some(nonce)
}

/// The nonce that the page's scripts need.
pub(super) fn nonce(headers: &Headers) -> Option<&str> {
    policies(headers).filter_map(|policy| sources(policy, FOR_SCRIPTS)).flatten().find_map(as_nonce)
}

/// Where a policy would block anteroom's two paths, adds just those. Express's error pages have `default-src 'none'`,
/// and a page that throws is the one that most needs to follow the next save.
pub(super) fn allow_reloading(headers: &mut Headers, host: &str) {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-:".contains(&byte);
    let widened: Vec<String> = policies(headers).map(|policy| widen(policy, host)).collect();
    if !host.is_empty() && host.bytes().all(is_plain) && !policies(headers).eq(&widened) {
        headers.set(SECURITY_POLICY, widened.join(",").trim().as_bytes());
    }
}

/// A directive that stands twice counts as it first stands, so the wider ones go in front.
fn widen(policy: &str, host: &str) -> String {
    let paths = format!("{host}/.anteroom/");
    let with_sockets = format!("{paths} ws://{paths} wss://{paths}");
    let mut front = String::new();
    for (directives, added) in [(FOR_SCRIPTS, paths), (FOR_CONNECTIONS, with_sockets)] {
        let Some(mut sources) = sources(policy, directives) else { continue };
        let has_nonce = directives == FOR_SCRIPTS && sources.iter().any(|source| as_nonce(source).is_some());
        if !has_nonce && !sources.contains(&"'self'") {
            sources.retain(|source| *source != "'none'");
            sources.push(&added);
            front += &format!("{} {}; ", directives[0], sources.join(" "));
        }
    }
    front + policy
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(policy: &str) -> Headers {
        let mut headers = Headers::default();
        headers.append(SECURITY_POLICY, policy.as_bytes());
        headers
    }

    #[test]
    fn the_nonce_is_that_of_scripts_and_never_markup() {
        for (policy, expected) in [
            ("style-src 'nonce-a'; script-src 'strict-dynamic' 'nonce-b+/='", Some("b+/=")),
            ("default-src 'nonce-a'", Some("a")),
            ("default-src 'nonce-a'; script-src 'self'", None),
            (r#"script-src 'nonce-"><img>'"#, None),
        ] {
            assert_eq!(nonce(&with(policy)), expected, "{policy}");
        }
    }

    #[test]
    fn a_policy_is_widened_only_where_it_blocks_and_only_by_our_paths() {
        let sockets = "h:1/.anteroom/ ws://h:1/.anteroom/ wss://h:1/.anteroom/";
        for (policy, host, front) in [
            ("default-src 'self'", "h:1", String::new()),
            ("script-src 'nonce-a'; img-src 'none', frame-ancestors 'none'", "h:1", String::new()),
            ("default-src 'none'", "h:1", format!("script-src-elem h:1/.anteroom/; connect-src {sockets}; ")),
            ("connect-src api.example", "h:1", format!("connect-src api.example {sockets}; ")),
            ("default-src 'none'", "h;script-src *", String::new()),
        ] {
            let mut headers = with(policy);
            allow_reloading(&mut headers, host);
            assert_eq!(headers.get(SECURITY_POLICY), Some((front + policy).as_bytes()));
        }
    }
}
