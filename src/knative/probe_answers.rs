//! Answering the probes of kubelet, the activator, the autoscaler and the ingress.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, StatusCode};

use super::text;
use crate::{
    health::{Reason, Status, Verdict},
    message::{Name, names::USER_AGENT},
    monitor::HealthMonitor,
    probe::Prober,
    proxy::{ProxyError, ProxyRequest, Stage, Step, drain::Drain, plain_text},
    revision::StatusStore,
    upstream::Refusal,
};

const PROBE: Name = Name::new("K-Network-Probe");
const HASH: Name = Name::new("K-Network-Hash");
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
        let probe = call.header(PROBE);
        let agent = call.header(USER_AGENT).unwrap_or_default();
        let is_ours = !matches!(self.readiness, Readiness::Reported(_)) || probe.is_some();
        let is_check = is_ours && CHECKERS.iter().any(|checker| agent.starts_with(checker));
        let response = match probe.unwrap_or_default() {
            value if !is_check && value != b"probe" => return Step::Next(call),
            _ if self.drain.is_draining() => shutting_down(),
            b"queue" => return Step::Answer(Box::pin(async move { Ok(call.answer(self.health_check().await)) })),
            other if is_check => bad_probe(format!("unexpected probe header value: {}\n", text(other))),
            _ => match call.header(HASH).filter(|hash| !hash.is_empty()).map(<[u8]>::to_vec) {
                Some(hash) => {
                    let mut response = call.answer(Response::new(Bytes::new()));
                    response.head.headers.append(HASH, &hash);
                    return Step::answer(response);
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
