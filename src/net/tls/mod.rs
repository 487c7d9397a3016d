//! TLS, with rustls. None of it runs unless a feature that needs it is on.

mod client;
mod policy;
mod server;

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
pub use client::{trusting, unverified};
pub use policy::Policy;
use rustls::{
    RootCertStore,
    pki_types::{
        CertificateDer,
        pem::{self, PemObject},
    },
};
pub use server::{ClientAuth, Identity, acceptor};

fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(explain)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// The library shows the line at fault as a list of bytes.
fn explain(error: pem::Error) -> anyhow::Error {
    match error {
        pem::Error::MissingSectionEnd { .. } => anyhow!("it is cut off before its END line"),
        pem::Error::IllegalSectionStart { .. } => anyhow!("a BEGIN line is malformed"),
        error => error.into(),
    }
}

fn read_roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (usable, _) = roots.add_parsable_certificates(read_certificates(path)?);
    ensure!(usable > 0, "{} holds no usable certificate", path.display());
    Ok(roots)
}
