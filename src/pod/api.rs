//! Calls to the Kubernetes API server as the pod's service account.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::{
    Method, Request, Response, StatusCode, Uri, Version,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
};

use hyper::body::Incoming;

use crate::{
    client::{self, BackOff, Client, jitter},
    net::tls,
};

pub const TIMEOUT: Duration = Duration::from_secs(10);
const BACK_OFF: BackOff = BackOff { first: Duration::from_millis(400), max: Duration::from_secs(60) };
/// Rights may be granted later, so even a refusal is tried again, rarely.
const MISCONFIGURED_PAUSE: Duration = Duration::from_secs(600);

pub enum ApiError {
    /// Only a person can fix it, and the text says how.
    Misconfigured(String),
    Status {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    Passing(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for ApiError {
    fn from(error: E) -> Self {
        Self::Passing(error.into())
    }
}

pub struct Api {
    /// `host:port`; `None` outside a cluster.
    pub server: Option<String>,
    pub account: PathBuf,
    pub namespace: String,
}

impl Api {
    /// `resource` is below the pod's namespace, and `right` is the RBAC rule that the call needs.
    pub async fn call(
        &self,
        method: Method,
        resource: &str,
        body: Bytes,
        right: &str,
    ) -> Result<Response<Incoming>, ApiError> {
        let server = self.server.as_ref();
        let server = server
            .ok_or_else(|| ApiError::Misconfigured("KUBERNETES_SERVICE_HOST is not set; this is not a pod".into()))?;
        // Both files are read for each call, since kubelet rotates them.
        let token = std::fs::read_to_string(self.account.join("token")).map_err(|error| {
            ApiError::Misconfigured(format!(
                "there is no service account token ({error}); set automountServiceAccountToken to true"
            ))
        })?;
        let bad_authority = |error: anyhow::Error| {
            ApiError::Misconfigured(format!(
                "the API server cannot be verified ({error:#}); check the ConfigMap kube-root-ca.crt"
            ))
        };
        let tls = tls::trusting(Some(&self.account.join("ca.crt")), Version::HTTP_11).map_err(bad_authority)?;
        let url: Uri = format!("https://{server}/api/v1/namespaces/{}/{resource}", self.namespace).parse()?;
        let request = (Request::builder().method(method).uri(&url))
            .header(AUTHORIZATION, format!("Bearer {}", token.trim()))
            .header(USER_AGENT, concat!("anteroom/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/json")
            .body(body)?;
        let client = Client::new(tls, Version::HTTP_11);
        let response = match tokio::time::timeout(TIMEOUT, client.send(request)).await.context("no answer in time")? {
            Err(error) if is_certificate_error(&error) => return Err(bad_authority(error)),
            result => result?,
        };
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::FORBIDDEN => Err(ApiError::Misconfigured(format!(
                "the service account may not {right} in namespace {} (403); grant it as in deploy/rbac.yaml",
                self.namespace
            ))),
            status => Err(ApiError::Status { status, retry_after: client::retry_after(response.headers()) }),
        }
    }
}

fn is_certificate_error(error: &anyhow::Error) -> bool {
    // `io::Error` leaves the error that it wraps out of the chain.
    let mut causes = error.chain().flat_map(|cause| {
        std::iter::successors(Some(cause), |cause| Some(cause.downcast_ref::<std::io::Error>()?.get_ref()?))
    });
    causes.any(|cause| matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))))
}

impl ApiError {
    /// The pause before the next call. `failures` counts those in a row, including this one.
    pub fn retry_delay(&self, failures: u32) -> Duration {
        let pause = jitter(BACK_OFF.after(failures));
        match self {
            Self::Misconfigured(_) => jitter(MISCONFIGURED_PAUSE),
            Self::Status { retry_after: Some(asked), .. } => BACK_OFF.max.min(*asked) + pause,
            _ => pause,
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Misconfigured(fix) => fix.clone(),
            Self::Status { status, .. } => format!("the API server answered {status}"),
            Self::Passing(error) => format!("{error:#}"),
        }
    }

    pub fn passing(what: &'static str) -> Self {
        Self::Passing(anyhow!(what))
    }
}
