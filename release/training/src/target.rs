//! How a client reaches the proxy.

use std::{net::SocketAddr, path::Path, sync::Arc};

use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

const SERVER_NAME: &str = "localhost";

pub struct Target {
    pub address: SocketAddr,
    pub tls: Option<TlsConnector>,
}

impl Target {
    pub async fn connect(&self) -> anyhow::Result<TokioIo<Either<TcpStream, TlsStream<TcpStream>>>> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(TokioIo::new(match &self.tls {
            None => Either::Left(stream),
            Some(tls) => Either::Right(tls.connect(SERVER_NAME.try_into()?, stream).await?),
        }))
    }
}

/// Writes a new certificate and its key, and returns a client that trusts it.
pub fn issue_certificate(certificate: &Path, key: &Path) -> anyhow::Result<TlsConnector> {
    let pair = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
    std::fs::write(certificate, pair.cert.pem())?;
    std::fs::write(key, pair.signing_key.serialize_pem())?;
    let mut roots = RootCertStore::empty();
    roots.add(pair.cert.der().clone())?;
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
    Ok(Arc::new(config).into())
}
