//! Versions, cipher suites and curves, under the names that Knative's settings use.

use anyhow::{Context, bail, ensure};
use rustls::{
    SupportedCipherSuite, SupportedProtocolVersion,
    crypto::{
        CryptoProvider, SupportedKxGroup,
        aws_lc_rs::{ALL_CIPHER_SUITES, default_provider, kx_group},
    },
    version::{TLS12, TLS13},
};

pub struct Policy {
    pub(super) versions: Vec<&'static SupportedProtocolVersion>,
    pub(super) provider: CryptoProvider,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Version {
    Tls12,
    Tls13,
}

/// TLS 1.2 and 1.3, for clients that the operator does not choose.
impl Default for Policy {
    fn default() -> Self {
        Self { versions: vec![&TLS13, &TLS12], provider: default_provider() }
    }
}

impl Policy {
    /// Reads `<prefix>_MIN_VERSION`, `_MAX_VERSION`, `_CIPHER_SUITES` and `_CURVE_PREFERENCES`.
    pub fn read(prefix: &str, lookup: impl Fn(&str) -> Option<String>) -> anyhow::Result<Self> {
        let setting = |suffix: &str| {
            let name = format!("{prefix}_{suffix}");
            (lookup(&name).unwrap_or_default(), name)
        };
        let version = |suffix| match setting(suffix) {
            (value, _) if value == "1.2" => Ok(Version::Tls12),
            (value, _) if value == "1.3" || value.is_empty() => Ok(Version::Tls13),
            (value, name) => bail!("{name}: {value:?} is not 1.2 or 1.3"),
        };
        let least = version("MIN_VERSION")?;
        let most = version("MAX_VERSION")?;
        ensure!(least <= most, "{prefix}_MAX_VERSION: 1.2 is below the minimum; set {prefix}_MIN_VERSION to 1.2 too");
        let allowed = [(Version::Tls13, &TLS13), (Version::Tls12, &TLS12)].into_iter();
        let versions = allowed.filter(|(version, _)| (least..=most).contains(version)).map(|(_, it)| it).collect();

        let mut provider = default_provider();
        // As in Go, the list narrows TLS 1.2 only.
        let suites = if least == Version::Tls12 { choose(setting("CIPHER_SUITES"), cipher_suite)? } else { Vec::new() };
        if !suites.is_empty() {
            provider.cipher_suites.retain(|suite| suite.tls13().is_some());
            provider.cipher_suites.extend(suites.into_iter().filter(|suite| suite.tls13().is_none()));
        }
        let curves = choose(setting("CURVE_PREFERENCES"), curve)?;
        if !curves.is_empty() {
            provider.kx_groups = curves;
        }
        Ok(Self { versions, provider })
    }
}

/// Leaves out what rustls lacks, with a warning: offering less than a list allows stays within the operator's policy.
fn choose<T>((list, name): (String, String), find: fn(&str) -> anyhow::Result<Option<T>>) -> anyhow::Result<Vec<T>> {
    let mut found = Vec::new();
    let mut lacking = Vec::new();
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        match find(item).with_context(|| name.clone())? {
            Some(choice) => found.push(choice),
            None => lacking.push(item),
        }
    }
    if !lacking.is_empty() {
        let lacking = lacking.join(", ");
        ensure!(!found.is_empty(), "{name}: rustls cannot offer {lacking}, and the list has nothing else");
        tracing::warn!("{name}: rustls cannot offer {lacking}; using the rest of the list");
    }
    Ok(found)
}

fn cipher_suite(name: &str) -> anyhow::Result<Option<SupportedCipherSuite>> {
    ensure!(name.starts_with("TLS_"), "{name:?} is not the IANA name of a cipher suite");
    let is_named = |suite: &SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13_", "TLS_") == name;
    Ok(ALL_CIPHER_SUITES.iter().copied().find(is_named))
}

fn curve(name: &str) -> anyhow::Result<Option<&'static dyn SupportedKxGroup>> {
    Ok(Some(match name {
        "X25519" => kx_group::X25519,
        "X25519MLKEM768" => kx_group::X25519MLKEM768,
        "CurveP256" | "P-256" => kx_group::SECP256R1,
        "CurveP384" | "P-384" => kx_group::SECP384R1,
        "CurveP521" | "P-521" => return Ok(None),
        _ => bail!("{name:?} is not a known curve; use X25519, X25519MLKEM768, P-256 or P-384"),
    }))
}
