//! The HTTP probe, with kubelet's rules.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT},
    uri::PathAndQuery,
};

use super::{
    attempt::{AGENT, Failure},
    spec::{HttpGet, Scheme},
};
use crate::net::{
    Dialer,
    client::{self, Client},
};

const MAX_REQUESTS: usize = 10;
/// The body is read only to spare the app a broken pipe, so neither limit fails the probe.
const MAX_BODY_BYTES: usize = 10 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_millis(50);

struct Target {
    scheme: Scheme,
    /// `None` is the probe's own.
    port: Option<u16>,
    path: PathAndQuery,
}

pub async fn get(probe: &HttpGet, dialer: &Dialer) -> Result<(), Failure> {
    let mut target = Target { scheme: probe.scheme, port: None, path: probe.path.clone() };
    for _ in 0..MAX_REQUESTS {
        let elsewhere = target.port.map(|port| dialer.with_port(port));
        let response =
            fetch(probe, &target, elsewhere.as_ref().unwrap_or(dialer)).await.map_err(|failure| match failure {
                // A closed port elsewhere says nothing of the app's own.
                Failure::Dial(error) if elsewhere.is_some() => Failure::NotYet(format!("after a redirect, {error}")),
                failure => failure,
            })?;
        match (response.status().as_u16(), redirect(&response, &target, dialer)) {
            (_, Some(next)) => target = next,
            (200..400, None) => return Ok(()),
            (status, None) => return Err(Failure::NotYet(format!("the HTTP probe answered {status}"))),
        }
    }
    Err(Failure::NotYet(format!("the HTTP probe stopped after {MAX_REQUESTS} redirects")))
}

/// Asks a port that may be the app's for `/`. A hot-reload socket answers 426, and other side ports speak no HTTP. A server
/// that takes its time may be compiling the page.
pub async fn serves_pages(dialer: &Dialer) -> bool {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let probe = HttpGet { scheme: Scheme::Http, path: PathAndQuery::from_static("/"), headers: Default::default() };
    let target = Target { scheme: probe.scheme, port: None, path: probe.path.clone() };
    let answer = tokio::time::timeout(TIMEOUT, fetch(&probe, &target, dialer)).await;
    answer.ok().is_none_or(|answer| answer.is_ok_and(|response| response.status() != StatusCode::UPGRADE_REQUIRED))
}

async fn fetch(probe: &HttpGet, target: &Target, dialer: &Dialer) -> Result<Response<()>, Failure> {
    if target.scheme == Scheme::Detect {
        match fetch_by(Version::HTTP_2, probe, target, dialer).await {
            Err(Failure::NotYet(_)) => {}
            result => return result,
        }
    }
    fetch_by(Version::HTTP_11, probe, target, dialer).await
}

async fn fetch_by(
    version: Version,
    probe: &HttpGet,
    target: &Target,
    dialer: &Dialer,
) -> Result<Response<()>, Failure> {
    let client = Client::over(dialer.connect().await?, version);
    let exchange = async {
        let mut headers = probe.headers.clone();
        // HTTP/2 names its host in the URL.
        let host = if version == Version::HTTP_2 { headers.remove(HOST) } else { None };
        let authority = host.map_or_else(|| dialer.address().to_string().into(), |host| host.as_bytes().to_vec());
        let scheme = if target.scheme == Scheme::Https { "https" } else { "http" };
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
        // An empty `Accept` is how a probe asks for none.
        if headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*")).is_empty() {
            headers.remove(ACCEPT);
        }
        if version == Version::HTTP_11 {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let url = Uri::builder().scheme(scheme).authority(authority).path_and_query(target.path.clone()).build()?;
        let mut request = Request::get(url).version(version).body(Bytes::new())?;
        *request.headers_mut() = headers;
        let mut response = client.send(request).await?;
        let _ = tokio::time::timeout(BODY_TIMEOUT, client::collect(response.body_mut(), MAX_BODY_BYTES)).await;
        Ok(response.map(drop))
    };
    exchange.await.map_err(|error| Failure::of("the HTTP probe", &error))
}

/// Where a redirect leads, unless that is another host: kubelet counts such a redirect as a pass.
fn redirect(response: &Response<()>, from: &Target, dialer: &Dialer) -> Option<Target> {
    use StatusCode as S;
    [S::MOVED_PERMANENTLY, S::FOUND, S::SEE_OTHER, S::TEMPORARY_REDIRECT, S::PERMANENT_REDIRECT]
        .contains(&response.status())
        .then_some(())?;
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    let own_scheme = if from.scheme == Scheme::Https { "https" } else { "http" };
    let is_absolute =
        location.split_once("://").is_some_and(|(scheme, _)| scheme.bytes().all(|b| b.is_ascii_alphabetic()));
    let url: Uri = match location {
        _ if location.starts_with("//") => format!("{own_scheme}:{location}").parse(),
        _ if location.starts_with('/') || is_absolute => location.parse(),
        _ => format!("{}/{location}", from.path.path().rsplit_once('/')?.0).parse(),
    }
    .ok()?;
    let path = url.path_and_query()?.clone();
    let Some(host) = url.host() else { return Some(Target { path, ..*from }) };
    let (scheme, default_port) =
        if url.scheme_str() == Some("https") { (Scheme::Https, 443) } else { (Scheme::Http, 80) };
    let port = Some(url.port_u16().unwrap_or(default_port));
    (host.trim_matches(['[', ']']).parse() == Ok(dialer.address().ip())).then_some(Target { scheme, port, path })
}
