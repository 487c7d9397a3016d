//! Answering the probes of kubelet, the activator, the autoscaler and the ingress.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, Response, StatusCode, header::USER_AGENT};

use super::text;
use crate::{
    health::{Reason, Status, Verdict},
    monitor::HealthMonitor,
    probe::Prober,
    proxy::{ProxyError, ProxyRequest, Stage, Step, drain::Drain, plain_text},
    revision::StatusStore,
    upstream::Refusal,
};

const PROBE: HeaderName = HeaderName::from_static("k-network-probe");
const HASH: HeaderName = HeaderName::from_static("k-network-hash");
const CHECKERS: [&[u8]; 3] = [b"kube-probe/", b"Knative-Activator-Probe", b"Knative-Autoscaling-Probe"];

/// Where a health check gets its answer.
pub enum Readiness {
    /// `sidecar`: a fresh attempt.
    Probed(Arc<Prober>, Arc<HealthMonitor>),
    /// `sidecar` with no probe.
    Always,
    /// `run`: what its own probing says. It is not inside Knative, so a plain `kube-probe/` request is the app's.
    Reported(&'static StatusStore),
}

pub struct ProbeAnswers {
    pub readiness: Readiness,
    pub drain: &'static Drain,
}

impl Stage for ProbeAnswers {
    fn enter(&'static self, call: ProxyRequest) -> Step {
        let (probe, agent) = (call.header(&PROBE), call.header(&USER_AGENT).unwrap_or_default());
        let is_ours = !matches!(self.readiness, Readiness::Reported(_)) || probe.is_some();
        let is_check = is_ours && CHECKERS.iter().any(|checker| agent.starts_with(checker));
        let response = match probe.unwrap_or_default() {
            value if !is_check && value != b"probe" => return Step::Next(call),
            _ if self.drain.is_draining() => shutting_down(),
            b"queue" => return Step::Answer(Box::pin(async move { Ok(call.answer(self.health_check().await)) })),
            other if is_check => bad_probe(format!("unexpected probe header value: {}\n", text(other))),
            _ => match call.request.headers().get(HASH).filter(|hash| !hash.is_empty()) {
                Some(hash) => {
                    let mut response = Response::new(Bytes::new());
                    response.headers_mut().insert(HASH, hash.clone());
                    response
                }
                None => bad_probe("a probe request must contain a non-empty \"K-Network-Hash\" header\n".into()),
            },
        };
        Step::answer(call.answer(response))
    }
}

impl ProbeAnswers {
    async fn health_check(&self) -> Response<Bytes> {
        let ready = match &self.readiness {
            Readiness::Always => Verdict::holds(),
            Readiness::Reported(store) => store.snapshot().current.conditions.ready.verdict.clone(),
            Readiness::Probed(prober, monitor) => tokio::select! {
                passed = prober.check() => match monitor.health().ready() {
                    _ if passed => Verdict::holds(),
                    ready if ready.status == Status::True => Verdict::fails(Reason::ProbeFailed, "the probe did not finish in time"),
                    not_ready => not_ready,
                },
                () = self.drain.begun() => return shutting_down(),
            },
        };
        match ready.reason {
            None => plain_text(StatusCode::OK, "queue"),
            Some(reason) => ProxyError::Refused(Refusal::Failed(reason))
                .response_saying(format!("{reason}: {}\n", ready.message.public())),
        }
    }
}

fn shutting_down() -> Response<Bytes> {
    ProxyError::Refused(Refusal::ShuttingDown).response()
}

fn bad_probe(body: String) -> Response<Bytes> {
    ProxyError::BadRequest(StatusCode::BAD_REQUEST, "").response_saying(body)
}
