//! Who may see the app's output and give commands.
//!
//! The right belongs to the user who started anteroom and to root, and the kernel says who a caller is. The other checks
//! turn away callers whose connection is the owner's, but who act for someone else: a web page in the developer's browser,
//! or a proxy that says what it is.

use std::net::SocketAddr;

use http::{HeaderValue, Uri, uri::Scheme};
use rustix::process::{Uid, geteuid};
use tokio::sync::Mutex;

use crate::{
    message::{RequestHead, names::ORIGIN},
    net::{Peer, is_loopback_name},
    platform,
    proxy::{ProxyRequest, looks_local},
    unblock,
};

pub const OUTPUT_PATH: &str = "/output";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Viewer {
    Owner,
    Other,
}

impl Viewer {
    pub fn of(call: &ProxyRequest) -> impl Future<Output = Self> + use<> {
        let peer = call.exchange.shared_peer();
        let looks_local = looks_local(call);
        async move { if looks_local && client_user(&peer).await.is_some_and(is_owner) { Self::Owner } else { Self::Other } }
    }
}

pub fn is_owner(user: Uid) -> bool {
    user == geteuid() || user.is_root()
}

/// One lookup runs at a time, so that callers cannot take the threads that start and stop the app.
async fn client_user(peer: &Peer) -> Option<Uid> {
    static TURN: Mutex<()> = Mutex::const_new(());
    if let Some(&user) = peer.user.get() {
        return Some(user);
    }
    let turn = TURN.lock().await;
    let client = peer.address;
    let server = peer.listener;
    let asking = unblock(move || {
        let _turn = turn;
        platform::client_user(client, server)
    });
    asking.await.map(|user| *peer.user.get_or_init(|| user))
}

/// Lets anteroom's error page, and no other page, read the output from the admin port.
pub struct PageAccess {
    scheme: Scheme,
    serving_port: u16,
    /// The app's own pages have the error page's origin, but not this key. Any visitor can read it off the error page,
    /// so it is worth nothing without the other checks.
    key: String,
}

impl PageAccess {
    pub fn new(scheme: Scheme, serving_port: u16) -> Result<Self, getrandom::Error> {
        Ok(Self { scheme, serving_port, key: format!("{:016x}", getrandom::u64()?) })
    }

    /// Where the page asks, unless the admin port shows output to nobody.
    pub fn url(&self, admin: SocketAddr) -> Option<Uri> {
        // A content security policy cannot name an IPv6 address.
        let host = if admin.is_ipv6() { "localhost".into() } else { admin.ip().to_string() };
        let url = format!("http://{host}:{}{OUTPUT_PATH}?{}", admin.port(), self.key);
        url.parse().ok().filter(|_| admin.ip().is_loopback())
    }

    /// The request's origin, if the request is the error page's.
    pub fn allowed_origin(&self, request: &RequestHead) -> Option<HeaderValue> {
        let origin = request.headers.get(ORIGIN)?;
        let url = Uri::try_from(origin).ok()?;
        let is_ours = url.scheme() == Some(&self.scheme)
            && is_loopback_name(url.authority()?.as_str())
            && url.port_u16().unwrap_or(if self.scheme == Scheme::HTTPS { 443 } else { 80 }) == self.serving_port;
        (is_ours && request.query() == Some(self.key.as_bytes())).then(|| origin.try_into().ok())?
    }
}
