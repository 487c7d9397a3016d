//! `--sticky`: a cookie that keeps a browser on one revision and one replica.
//!
//! The cookie is not signed, since all that it can choose is a replica that any visitor might have been given.

use crate::{
    message::{Headers, Name, names::COOKIE},
    upstream::{Affinity, Replica},
};

const SET_COOKIE: Name = Name::new("Set-Cookie");

pub struct StickyCookie {
    /// With its `=`.
    prefix: String,
}

impl StickyCookie {
    /// A browser sends a host's cookies to all of its ports, so the port keeps two instances apart.
    pub fn new(serving_port: u16) -> Self {
        Self { prefix: format!("anteroom-{serving_port}=") }
    }

    pub(super) fn affinity(&self, request: &Headers) -> Affinity {
        let mut pairs = request.all(COOKIE).flat_map(|line| line.split(|&byte| byte == b';'));
        let read = |pair: &[u8]| {
            let value = pair.trim_ascii().strip_prefix(self.prefix.as_bytes())?;
            let (revision, replica) = str::from_utf8(value).ok()?.split_once('.')?;
            Some(Affinity::Sticky(revision.parse().ok()?, replica.parse().ok()?))
        };
        pairs.find_map(read).unwrap_or(Affinity::Any)
    }

    /// Sets the cookie, unless the request had it right.
    pub(super) fn renew(&self, request: &Headers, response: &mut Headers, replica: &Replica, is_tls: bool) {
        let Replica { revision, number, .. } = *replica;
        if self.affinity(request) != Affinity::Sticky(revision, number) {
            let secure = if is_tls { "; Secure" } else { "" };
            let cookie = format!("{}{revision}.{number}; Path=/; HttpOnly; SameSite=Lax{secure}", self.prefix);
            response.append(SET_COOKIE, cookie.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_ports_well_formed_cookie_counts() {
        let ours = Affinity::Sticky("5".parse().unwrap(), "2".parse().unwrap());
        for (lines, expected) in [
            (&["a=b; anteroom-80=00005.2;c=d"][..], ours),
            (&["a=\u{fc}", "anteroom-80=junk; anteroom-80=5.2"], ours),
            (&["anteroom-8080=00005.2; x=anteroom-80=00005.2"], Affinity::Any),
            (&["anteroom-80=5", "anteroom-80=5.99999999999", "anteroom-80=.", ""], Affinity::Any),
        ] {
            let mut headers = Headers::default();
            for line in lines {
                headers.append(COOKIE, line.as_bytes());
            }
            assert_eq!(StickyCookie::new(80).affinity(&headers), expected, "{lines:?}");
        }
    }
}
