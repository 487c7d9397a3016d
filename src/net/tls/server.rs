//! Serving TLS with a certificate that is renewed under us.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use parking_lot::RwLock;
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::{Policy, certificate::Certificate, pem};

const RELOAD_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Whether clients show a certificate, and the file of authorities that may have signed it.
pub enum ClientAuth {
    None,
    Optional(PathBuf),
    Required(PathBuf),
}

impl Identity {
    /// The pair, and its first certificate.
    fn load(&self, provider: &CryptoProvider) -> anyhow::Result<(CertifiedKey, Certificate)> {
        let key = pem::read_key(&self.key)?;
        let chain = pem::read_certificates(&self.certificate)?;
        let certificate_path = self.certificate.display();
        let key_path = self.key.display();
        let certificate = chain.first().and_then(|first| Certificate::parse(first));
        let certificate =
            certificate.with_context(|| format!("the first certificate in {certificate_path} is damaged"))?;
        let key = provider.key_provider.load_private_key(key).with_context(|| format!("cannot use {key_path}"))?;
        ensure!(
            key.public_key().is_none_or(|public_key| *public_key == certificate.public_key),
            "{certificate_path} and {key_path} are not a usable pair: the first certificate is for another key"
        );
        Ok((CertifiedKey::new(chain, key), certificate))
    }

    /// Only the dates are judged. Whom to trust is the client's business.
    fn check_dates(&self, certificate: &Certificate) -> anyhow::Result<()> {
        let now = Some(SystemTime::now());
        let path = self.certificate.display();
        ensure!(certificate.not_before <= now, "{path} is not valid yet");
        ensure!(now <= certificate.not_after, "{path} has expired");
        Ok(())
    }
}

/// One certificate for any server name: the activator checks a name other than the one it sends.
#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.read()))
    }
}

/// Also starts the task that reads the files again.
pub fn acceptor(identity: Identity, policy: Policy, client_auth: &ClientAuth) -> anyhow::Result<TlsAcceptor> {
    let provider = Arc::new(policy.provider);
    let (pair, certificate) = identity.load(&provider)?;
    // With no other to serve, this one at least lets a renewal take over without a restart.
    identity.check_dates(&certificate).unwrap_or_else(|error| warn!("clients will refuse TLS: {error:#}"));
    let current = Arc::new(Current(RwLock::new(Arc::new(pair))));
    let verifying = |path| {
        super::read_roots(path)
            .map(|roots| WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider)))
    };
    let verifier = match client_auth {
        ClientAuth::None => WebPkiClientVerifier::no_client_auth(),
        ClientAuth::Optional(path) => verifying(path)?.allow_unauthenticated().build()?,
        ClientAuth::Required(path) => verifying(path)?.build()?,
    };
    let mut config = ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&policy.versions)
        .context("the TLS versions, cipher suites and curves do not fit together")?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::clone(&current) as _);
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    tokio::spawn(reload(identity, provider, current));
    Ok(Arc::new(config).into())
}

async fn reload(identity: Identity, provider: Arc<CryptoProvider>, current: Arc<Current>) {
    let mut last_error = None;
    loop {
        tokio::time::sleep(RELOAD_PERIOD).await;
        let identity = identity.clone();
        let provider = Arc::clone(&provider);
        let load = move || {
            let (pair, certificate) = identity.load(&provider)?;
            identity.check_dates(&certificate).map(|()| pair)
        };
        let loaded = crate::unblock(load).await;
        let error = loaded.as_ref().err().map(|error| format!("{error:#}"));
        let is_news = error != last_error;
        last_error = error;
        match loaded {
            Ok(pair) if pair.cert != current.0.read().cert => {
                *current.0.write() = Arc::new(pair);
                info!("loaded a new TLS certificate");
            }
            Err(error) if is_news => warn!("keeping the old TLS certificate: {error:#}"),
            _ => {}
        }
    }
}
