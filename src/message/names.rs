//! The standard headers that anteroom reads or writes.

use super::Name;

pub const ACCEPT: Name = Name::new("Accept");
pub const CONNECTION: Name = Name::new("Connection");
pub const CONTENT_LENGTH: Name = Name::new("Content-Length");
pub const CONTENT_TYPE: Name = Name::new("Content-Type");
pub const COOKIE: Name = Name::new("Cookie");
pub const DATE: Name = Name::new("Date");
pub const EXPECT: Name = Name::new("Expect");
pub const FETCH_MODE: Name = Name::new("Sec-Fetch-Mode");
pub const FORWARDED: Name = Name::new("Forwarded");
pub const HOST: Name = Name::new("Host");
pub const ORIGIN: Name = Name::new("Origin");
pub const REFERER: Name = Name::new("Referer");
pub const TE: Name = Name::new("Te");
pub const TRAILER: Name = Name::new("Trailer");
pub const TRANSFER_ENCODING: Name = Name::new("Transfer-Encoding");
pub const UPGRADE: Name = Name::new("Upgrade");
pub const USER_AGENT: Name = Name::new("User-Agent");
pub const X_FORWARDED_FOR: Name = Name::new("X-Forwarded-For");
pub const X_FORWARDED_HOST: Name = Name::new("X-Forwarded-Host");
pub const X_FORWARDED_PROTO: Name = Name::new("X-Forwarded-Proto");

/// The headers that concern one connection alone (RFC 9110, section 7.6.1).
pub const HOP_BY_HOP: [Name; 8] = [
    CONNECTION,
    Name::new("Keep-Alive"),
    Name::new("Proxy-Authenticate"),
    Name::new("Proxy-Authorization"),
    Name::new("Proxy-Connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// A server that merges trailers into the head would act on these too late, or twice (RFC 9110, section 6.5.1).
pub const NEVER_IN_TRAILERS: [Name; 10] = [
    Name::new("Authorization"),
    Name::new("Cache-Control"),
    Name::new("Content-Encoding"),
    CONTENT_LENGTH,
    Name::new("Content-Range"),
    CONTENT_TYPE,
    HOST,
    Name::new("Max-Forwards"),
    Name::new("Set-Cookie"),
    TRAILER,
];
