//! Serving the ports other than the serving one: admin, metrics and Knative's own.

use std::sync::LazyLock;

use tokio::net::TcpListener;

use crate::{
    budget::Budget,
    proxy::Handler,
    server::{self, Server},
};

/// These ports share a memory budget of their own, so that no traffic can stop a scrape or a command.
const SIDE_BUDGET: usize = 8 * 1024 * 1024;

pub fn side_server(handler: Handler, listener: TcpListener, tls: Option<tokio_rustls::TlsAcceptor>) -> &'static Server {
    let server = side_server_for(handler);
    server.serve(listener, tls);
    server
}

pub fn side_server_for(handler: Handler) -> &'static Server {
    static BUDGET: LazyLock<&Budget> = LazyLock::new(|| Budget::new(SIDE_BUDGET));
    Server::new(handler, server::ServerSettings::plain(&BUDGET))
}
