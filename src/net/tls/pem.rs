//! PEM files as people join and save them.
//!
//! rustls passes over whatever it does not recognise, so a chain with a damaged marker would lose a certificate in silence.
//! The sections are therefore found here, and rustls decodes each.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, bail, ensure};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tracing::debug;

/// Several times a system's whole bundle of authorities.
const MAX_BYTES: usize = 4 * 1024 * 1024;

struct Section {
    /// Of its BEGIN marker.
    line: usize,
    label: String,
    body: String,
}

impl Section {
    fn decode<T: PemObject>(&self) -> anyhow::Result<T> {
        let Self { line, label, body } = self;
        let tidy = format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n");
        T::from_pem_slice(tidy.as_bytes()).ok().with_context(|| format!("the {label} at line {line} is not usable"))
    }
}

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates = read(path)
        .and_then(|text| certificates(&text, refuse))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// A system's bundle holds whatever its packages put there, and one authority that is left out spoils no other.
pub fn read_authorities(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let skip = |fault: String| {
        debug!("skipping part of {}: {fault}", path.display());
        Ok(())
    };
    read(path).and_then(|text| certificates(&text, skip)).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    read(path).and_then(|text| key(&text)).with_context(|| format!("cannot read a private key from {}", path.display()))
}

/// The text around the sections may be in any encoding.
fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn refuse(fault: String) -> anyhow::Result<()> {
    bail!(fault)
}

fn certificates(
    text: &str,
    on_fault: impl Fn(String) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let mut certificates = Vec::new();
    for section in sections(text, &on_fault)?.iter().filter(|section| section.label.ends_with("CERTIFICATE")) {
        match section.decode() {
            Ok(certificate) => certificates.push(certificate),
            Err(error) => on_fault(error.to_string())?,
        }
    }
    Ok(certificates)
}

fn key(text: &str) -> anyhow::Result<PrivateKeyDer<'static>> {
    let sections = sections(text, refuse)?;
    let key = sections.iter().find(|section| section.label.ends_with("PRIVATE KEY")).context("it holds none as PEM")?;
    // The older formats say it in a header.
    if key.label.starts_with("ENCRYPTED") || key.body.contains(",ENCRYPTED") {
        bail!("it is encrypted; make a copy without the passphrase, with `openssl pkey -in KEY -out COPY`");
    }
    key.decode()
}

/// If `on_fault` lets a fault pass, the section that it is in is left out.
fn sections(text: &str, on_fault: impl Fn(String) -> anyhow::Result<()>) -> anyhow::Result<Vec<Section>> {
    let mut sections = Vec::new();
    let mut open = None::<Section>;
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        if line.contains('\0') {
            on_fault(format!("line {number} is not plain text; save the file as PEM, in ASCII or UTF-8"))?;
            open = None;
            continue;
        }
        // A file with no final line end leaves its END marker on the line of the next file's BEGIN.
        let line = line.replace("----------BEGIN ", "-----\n-----BEGIN ");
        for piece in line.lines().map(str::trim).filter(|piece| !piece.starts_with('#')) {
            let marker = |word: &str| piece.strip_prefix(word)?.strip_suffix("-----").filter(|it| !it.contains("--"));
            match (marker("-----BEGIN "), marker("-----END "), &mut open) {
                (Some(label), _, _) => {
                    let begun = Section { line: number, label: label.into(), body: String::new() };
                    open.replace(begun).map_or(Ok(()), |unfinished| on_fault(cut_off(&unfinished)))?;
                }
                (_, Some(label), Some(section)) if label == section.label => sections.extend(open.take()),
                _ if resembles_a_marker(piece) => {
                    on_fault(format!("line {number} is a damaged or misplaced BEGIN or END line"))?;
                    open = None;
                }
                (_, _, Some(section)) => section.body.extend([piece, "\n"]),
                (_, _, None) => {}
            }
        }
    }
    open.map_or(Ok(()), |unfinished| on_fault(cut_off(&unfinished)))?;
    Ok(sections)
}

/// A word processor turns the dashes into other ones.
fn resembles_a_marker(line: &str) -> bool {
    let words = line.trim_start_matches(|it: char| !it.is_alphanumeric());
    line.contains("-----BEGIN ")
        || line.contains("-----END ")
        || words.starts_with("BEGIN ")
        || words.starts_with("END ")
}

fn cut_off(Section { line, label, .. }: &Section) -> String {
    format!("it is cut off before the END line of the {label} at line {line}")
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAF: &str = "-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n";
    const INTERMEDIATE: &str = "-----BEGIN CERTIFICATE-----\nBAUG\nBw==\n-----END CERTIFICATE-----\n";

    #[test]
    fn a_chain_is_whole_however_its_files_were_saved_and_joined() {
        let key = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n";
        for chain in [
            format!("{LEAF}{INTERMEDIATE}"),
            format!("\u{feff}{LEAF}\u{feff}{INTERMEDIATE}").replace('\n', "\r\n"),
            format!("{}{}", LEAF.trim_end(), INTERMEDIATE.trim_end()),
            format!("{}\u{feff}{INTERMEDIATE}", LEAF.trim_end()),
            format!("{LEAF}{INTERMEDIATE}").replace('\n', "\r"),
            format!("{LEAF}{INTERMEDIATE}").replace('\n', "\u{a0}\n\n    "),
            format!("subject=CN = BACK-END é\n{LEAF}{key}# -----BEGIN CERTIFICATE-----\n{INTERMEDIATE}"),
        ] {
            assert_eq!(
                certificates(&chain, refuse).unwrap(),
                [vec![1, 2, 3].into(), vec![4, 5, 6, 7].into()],
                "{chain}"
            );
        }
    }

    #[test]
    fn a_certificate_that_cannot_be_served_is_named_by_its_line_in_a_chain_and_skipped_among_authorities() {
        for damaged in [
            INTERMEDIATE.replacen("-----BEGIN", "----BEGIN", 1),
            INTERMEDIATE.replace("-----", "—–"),
            INTERMEDIATE.replace('\n', " "),
            INTERMEDIATE.replace("CERTIFICATE", "TRUSTED CERTIFICATE"),
            INTERMEDIATE.replace("BAUG", "BA*G"),
            INTERMEDIATE.chars().flat_map(|it| [it, '\0']).collect(),
            format!("{}\n{LEAF}", &INTERMEDIATE[..32]),
            INTERMEDIATE[..32].into(),
        ] {
            let error = certificates(&format!("{LEAF}{damaged}"), refuse).unwrap_err().to_string();
            assert!(error.contains("line 4"), "{damaged}: {error}");

            let (bundle, last) = (tempfile::NamedTempFile::new().unwrap(), LEAF.replace("AQID", "CAkK"));
            std::fs::write(&bundle, format!("{LEAF}{damaged}\n{last}")).unwrap();
            let mut authorities = read_authorities(bundle.path()).unwrap();
            authorities.dedup();
            assert_eq!(authorities, [vec![1, 2, 3].into(), vec![8, 9, 10].into()], "{damaged}");
        }
    }
}
