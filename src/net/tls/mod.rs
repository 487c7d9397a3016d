//! TLS, with rustls. None of it runs unless a feature that needs it is on.

mod certificate;
mod client;
mod detect;
mod pem;
mod policy;
mod server;

use std::path::Path;

use anyhow::ensure;
pub use client::{trusting, unverified};
pub use detect::{Detector, is_record};
pub use policy::Policy;
use rustls::RootCertStore;
pub use server::{ClientAuth, Identity, acceptor};

fn read_roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (usable, _) = roots.add_parsable_certificates(pem::read_authorities(path)?);
    ensure!(usable > 0, "{} holds no usable PEM certificate", path.display());
    Ok(roots)
}
