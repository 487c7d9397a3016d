//! The dates and the public key of a certificate that anteroom serves.
//!
//! rustls would read them too, but only from version 3 of X.509. Plain `openssl x509 -req` makes version 1, which clients
//! accept.

use std::time::SystemTime;

use der::{
    Decode, Encode, Tag, Tagged,
    asn1::{AnyRef, GeneralizedTime, UtcTime},
};

pub struct Certificate {
    /// `None` is a time before 1970.
    pub not_before: Option<SystemTime>,
    pub not_after: Option<SystemTime>,
    /// The whole `SubjectPublicKeyInfo`.
    pub public_key: Vec<u8>,
}

impl Certificate {
    /// RFC 5280, section 4.1.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let signed = *Vec::<AnyRef<'_>>::from_der(der).ok()?.first()?;
        let mut fields: Vec<AnyRef<'_>> = signed.decode_as().ok()?;
        // Of the fields that count here, only the version is optional.
        fields.retain(|field| !field.tag().is_context_specific());
        let [_serial, _algorithm, _issuer, validity, _subject, public_key] = fields[..] else { return None };
        let [not_before, not_after] = validity.decode_as::<Vec<AnyRef<'_>>>().ok()?[..] else { return None };
        Some(Self { not_before: time(not_before), not_after: time(not_after), public_key: public_key.to_der().ok()? })
    }
}

fn time(field: AnyRef<'_>) -> Option<SystemTime> {
    match field.tag() {
        Tag::UtcTime => Some(field.decode_as::<UtcTime>().ok()?.to_system_time()),
        _ => Some(field.decode_as::<GeneralizedTime>().ok()?.to_system_time()),
    }
}
