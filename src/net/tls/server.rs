//! Serving TLS with a certificate that is renewed under us.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use parking_lot::RwLock;
use rustls::{
    CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext},
    Error::InvalidCertificate,
    RootCertStore, ServerConfig,
    client::verify_server_cert_signed_by_trust_anchor,
    crypto::CryptoProvider,
    pki_types::{PrivateKeyDer, UnixTime, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use super::Policy;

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
    fn load(&self, provider: &CryptoProvider) -> anyhow::Result<CertifiedKey> {
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(super::explain)
            .with_context(|| format!("cannot read a private key from {}", self.key.display()))?;
        CertifiedKey::from_der(super::read_certificates(&self.certificate)?, key, provider)
            .with_context(|| format!("{} and {} are not a usable pair", self.certificate.display(), self.key.display()))
    }
}

/// Only the dates are judged. Whom to trust is the client's business, so any other verdict is a pass.
fn check_dates(pair: &CertifiedKey, path: &Path) -> anyhow::Result<()> {
    let certificate = ParsedCertificate::try_from(pair.end_entity_cert()?)?;
    match verify_server_cert_signed_by_trust_anchor(&certificate, &RootCertStore::empty(), &[], UnixTime::now(), &[]) {
        Err(InvalidCertificate(Expired | ExpiredContext { .. })) => bail!("{} has expired", path.display()),
        Err(InvalidCertificate(NotValidYet | NotValidYetContext { .. })) => {
            bail!("{} is not valid yet", path.display())
        }
        _ => Ok(()),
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
    let pair = identity.load(&provider)?;
    // With no other to serve, this one at least lets a renewal take over without a restart.
    check_dates(&pair, &identity.certificate).unwrap_or_else(|error| warn!("clients will refuse TLS: {error:#}"));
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
        let (identity, provider) = (identity.clone(), Arc::clone(&provider));
        let load = move || {
            let pair = identity.load(&provider)?;
            check_dates(&pair, &identity.certificate).map(|()| pair)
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
