//! The HTTP probe, with kubelet's rules.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response, StatusCode, Uri, Version,
    header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT},
    uri::PathAndQuery,
};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{
    failure::{Failure, describe},
    spec::{AGENT, HttpGet, Scheme},
};
use crate::{client::Client, net::Dialer};

const MAX_REQUESTS: usize = 10;
/// kubelet reads no more of a body, and passes whatever follows.
const MAX_BODY_BYTES: usize = 10 * 1024;
const ERROR_BODY_TIMEOUT: Duration = Duration::from_millis(50);
const HTTPS_ADVICE: &str = "exempt the probe's path from that redirect, or have the probe send the header \
                            X-Forwarded-Proto: https";

struct Target {
    scheme: Scheme,
    /// `None` is the probe's own.
    port: Option<u16>,
    path: PathAndQuery,
}

pub async fn get(probe: &HttpGet, dialer: &Dialer) -> Result<(), Failure> {
    let mut target = Target { scheme: probe.scheme, port: None, path: probe.path.clone() };
    // The status of the last redirect, if it led from plain HTTP to HTTPS.
    let mut to_https = None;
    for _ in 0..MAX_REQUESTS {
        let elsewhere = target.port.map(|port| dialer.with_port(port));
        let fetched = fetch(probe, &target, elsewhere.as_ref().unwrap_or(dialer)).await;
        let mut response = fetched.map_err(|failure| match (to_https, failure) {
            (Some(status), _) => Failure::NotYet(format!(
                "the HTTP probe answered {status} to https, which the app does not serve; {HTTPS_ADVICE}"
            )),
            // What another port does says nothing of the app's own.
            (None, failure) if elsewhere.is_some() => Failure::NotYet(format!("after a redirect, {failure}")),
            (None, failure) => failure,
        })?;
        match (response.status().as_u16(), redirect(&response, &target, dialer)) {
            (status, Some(next)) => {
                to_https = (next.scheme == Scheme::Https && target.scheme != Scheme::Https).then_some(status);
                target = next;
            }
            (200..400, None) => return read_body(response.body_mut()).await,
            (status, None) => {
                // Reading it spares the app a broken pipe.
                if !matches!(timeout(ERROR_BODY_TIMEOUT, read_body(response.body_mut())).await, Ok(Ok(()))) {
                    tracing::debug!("the body of a failed probe's answer was cut or late");
                }
                return Err(match response.status() {
                    rejection if rejection.is_client_error() => Failure::Rejected(rejection),
                    _ => Failure::NotYet(format!("the HTTP probe answered {status}")),
                });
            }
        }
    }
    Err(Failure::NotYet(format!("the HTTP probe stopped after {MAX_REQUESTS} redirects")))
}

/// A body that is late runs into the attempt's timeout.
async fn read_body(body: &mut Incoming) -> Result<(), Failure> {
    let mut read = 0;
    while read < MAX_BODY_BYTES
        && let Some(frame) = body.frame().await
    {
        let frame =
            frame.map_err(|error| Failure::NotYet(format!("the body of the HTTP probe's answer was cut: {error}")))?;
        read += frame.data_ref().map_or(0, Bytes::len);
    }
    Ok(())
}

/// Asks a port that may be the app's for `/`. A hot-reload socket answers 426, and other side ports speak no HTTP. A server
/// that takes its time may be compiling the page.
pub async fn serves_pages(dialer: &Dialer) -> bool {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let probe = HttpGet { scheme: Scheme::Http, path: PathAndQuery::from_static("/"), headers: Default::default() };
    let target = Target { scheme: probe.scheme, port: None, path: probe.path.clone() };
    let answer = timeout(TIMEOUT, fetch(&probe, &target, dialer)).await;
    answer.ok().is_none_or(|answer| answer.is_ok_and(|response| response.status() != StatusCode::UPGRADE_REQUIRED))
}

async fn fetch(probe: &HttpGet, target: &Target, dialer: &Dialer) -> Result<Response<Incoming>, Failure> {
    if target.scheme == Scheme::Detect {
        match fetch_by(Version::HTTP_2, probe, target, dialer).await {
            Err(Failure::NoAnswer(_)) => {}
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
) -> Result<Response<Incoming>, Failure> {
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
        client.send(request).await
    };
    exchange.await.map_err(|error| match target.scheme {
        Scheme::Https => Failure::NotYet(describe("the HTTP probe", &error)),
        Scheme::Http | Scheme::Detect => Failure::NoAnswer(describe("the HTTP probe", &error)),
    })
}

/// Where a redirect leads, unless that is another host: kubelet counts such a redirect as a pass.
fn redirect(response: &Response<Incoming>, from: &Target, dialer: &Dialer) -> Option<Target> {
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
