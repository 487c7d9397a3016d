//! Telling a person why their request was not served: a page for a browser, text for anything else.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use html_escape::{encode_double_quoted_attribute, encode_text};
use http::{
    HeaderValue, Method, Response, StatusCode, Uri,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};
use tokio::time::timeout;

use super::{ProxyError, ProxyRequest, Stage, Step, looks_local};
use crate::{
    health::{Reason, Verdict},
    message::{
        Name,
        names::{ACCEPT, FETCH_MODE},
    },
    probe::accepts,
    upstream::{Refusal, Replica},
};

/// How long a developer's browser spins before it is shown what the app is printing.
const TIMEOUT: Duration = Duration::from_secs(3);
const POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// The page asks for its own URL with this header, since no path is ours and the URL may work only once.
const POLL: Name = Name::new("Anteroom-Poll");

pub struct Diagnosis {
    pub ready: Verdict,
    /// What the app has printed lately.
    pub output: String,
    pub serving: Serving,
}

/// What a request would get now.
pub enum Serving {
    Replica(Arc<Replica>),
    /// The app is scaled to zero, and would be started.
    OnDemand,
    /// Not the edit that the diagnosis is about.
    OlderVersion,
    Nothing,
}

#[derive(Clone, Copy)]
pub enum Subject {
    /// The revision that gets the requests.
    App,
    /// The deploy of the last save, if that is under way or has failed, and else the app.
    LastEdit,
}

pub trait Diagnose: Sync {
    fn diagnose(&self, subject: Subject) -> Diagnosis;
}

pub trait AwaitEdit: Sync {
    /// Resolves when every save so far has been deployed, or with what to tell a browser if that failed.
    fn verdict(&'static self) -> BoxFuture<'static, Result<(), ProxyError>>;
}

/// How the app's output, which can hold secrets, gets to a person. No request on the serving port can prove that it
/// is local, so this never depends on the request.
pub enum OutputSource {
    /// The page fetches it from this URL, which only a browser on this machine can reach.
    AdminPort(Uri),
    /// The output is in the error response, because the user asked for that.
    Response,
    Nowhere,
}

pub struct Pages {
    pub source: &'static dyn Diagnose,
    pub output: OutputSource,
    /// Set under `--watch`.
    pub edits: Option<&'static dyn AwaitEdit>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Client {
    /// A navigation that can safely be made again.
    Browser,
    FormPost,
    Program,
}

#[derive(Clone, Copy)]
pub(super) struct Visitor {
    pages: &'static Pages,
    page_timeout: Option<Duration>,
    client: Client,
}

impl Pages {
    /// What a browser is told.
    pub fn diagnose(&self) -> Diagnosis {
        self.source.diagnose(if self.edits.is_some() { Subject::LastEdit } else { Subject::App })
    }

    pub(super) fn visitor(&'static self, call: &ProxyRequest) -> Visitor {
        // Browsers send `Sec-Fetch-*` to secure and local origins only.
        let navigates = call.header(FETCH_MODE) == Some(b"navigate")
            || call.header(ACCEPT).is_some_and(|accept| accept.starts_with(b"text/html"));
        let client = match call.request.head.method {
            _ if !navigates => Client::Program,
            Method::GET => Client::Browser,
            _ => Client::FormPost,
        };
        // Only somebody who will see the output gains from an early page; everyone else is better served by waiting.
        // A wrong guess shows a visitor the page without the output.
        let is_developer = || matches!(self.output, OutputSource::Response) || looks_local(call);
        Visitor { pages: self, page_timeout: (client == Client::Browser && is_developer()).then_some(TIMEOUT), client }
    }
}

/// Answers the page's own polls: 204 once the app takes connections, and until then the page as it is now.
impl Stage for Pages {
    fn enter(&'static self, call: ProxyRequest) -> Step {
        if call.header(POLL).is_none() {
            return Step::Next(call);
        }
        Step::Answer(Box::pin(async move {
            let has_recovered = match self.diagnose().serving {
                Serving::Replica(replica) => {
                    matches!(timeout(POLL_TIMEOUT, accepts(&replica.dialer)).await, Ok(Ok(())))
                }
                Serving::OnDemand => true,
                Serving::OlderVersion | Serving::Nothing => false,
            };
            if has_recovered {
                let mut recovered = Response::new(Bytes::new());
                *recovered.status_mut() = StatusCode::NO_CONTENT;
                recovered.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
                return Ok(call.answer(recovered));
            }
            let visitor = Visitor { client: Client::Browser, ..self.visitor(&call) };
            Ok(call.answer(visitor.explain(&ProxyError::Slow)))
        }))
    }
}

impl Visitor {
    /// How long this visitor waits for the app before it gets a page instead.
    pub fn page_timeout(self) -> Option<Duration> {
        self.page_timeout
    }

    /// A browser is never shown an older version than the files on disk. Other clients keep the last one that works.
    pub async fn await_edit(self) -> Result<(), ProxyError> {
        match self.pages.edits {
            Some(edits) if self.client != Client::Program => edits.verdict().await,
            _ => Ok(()),
        }
    }

    pub fn explain(self, error: &ProxyError) -> Response<Bytes> {
        let awaits_recovery = matches!(error, ProxyError::Slow | ProxyError::Refused(_))
            && *error != ProxyError::Refused(Refusal::QueueFull);
        let is_about_the_app = awaits_recovery || matches!(error, ProxyError::AppClosed | ProxyError::BadResponse(_));
        let Diagnosis { ready, output, serving } = match self.client {
            Client::Program if !is_about_the_app => return error.response(),
            Client::Program => self.pages.source.diagnose(Subject::App),
            Client::Browser | Client::FormPost => self.pages.diagnose(),
        };
        let detail = ready.message.public_summary();
        let (output, output_url) = match &self.pages.output {
            OutputSource::Response => (output.as_str(), None),
            OutputSource::AdminPort(url) => ("", Some(url)),
            OutputSource::Nowhere => ("", None),
        };
        if self.client == Client::Program {
            let parts = [error.text().as_str(), detail, output].map(str::to_owned);
            let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
            return error.response_saying(parts.join("\n\n") + "\n");
        }

        let (tone, title) = match (error, ready.reason) {
            (_, Some(Reason::ExitCode(_) | Reason::OomKilled)) => ("failed", "The app has crashed"),
            (_, Some(Reason::LivenessProbeFailed)) => ("failed", "The app has stopped answering"),
            (_, Some(Reason::RevisionFailed | Reason::ProgressDeadlineExceeded | Reason::StartupProbeFailed)) => {
                ("failed", "The app did not start")
            }
            _ if awaits_recovery => ("waiting", "Waiting for the app"),
            _ => ("failed", "The request failed"),
        };
        let reason = match ready.reason {
            Some(reason) => reason.to_string(),
            None if matches!(serving, Serving::Nothing | Serving::OnDemand) => "Starting".into(),
            None if *error == ProxyError::Slow => "Not accepting".into(),
            None => error.status().to_string(),
        };
        let mut detail = if detail.is_empty() { error.text() } else { detail.to_owned() };
        if matches!(serving, Serving::OlderVersion) {
            detail += ". This is your last edit; clients other than browsers still get the version before it.";
        }
        let reload = match self.client {
            Client::Browser if awaits_recovery => "on-recovery",
            // A reloader drops the request that it has when it restarts.
            Client::Browser if *error == ProxyError::AppClosed => "once",
            // Reloading at once would repeat the request that just failed, over and over.
            Client::Browser => "after-outage",
            _ => "never",
        };
        let page = format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            script = include_str!("page.js"),
            tone = tone,
            title = title,
            reload = reload,
            reason = encode_text(&reason),
            detail = encode_text(&detail),
            output = encode_text(output),
            output_url = encode_double_quoted_attribute(&output_url.map(Uri::to_string).unwrap_or_default()),
        );
        let mut response = error.response_saying(page);
        let admin = output_url.and_then(Uri::authority).map(|admin| format!(" http://{admin}")).unwrap_or_default();
        let policy = format!(
            "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'{admin}; \
             img-src data:"
        );
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.extend(HeaderValue::try_from(policy).ok().map(|policy| (CONTENT_SECURITY_POLICY, policy)));
        response
    }
}
