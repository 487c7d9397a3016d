//! The controller's own metrics, and the port that serves them.

use std::{convert::Infallible, sync::LazyLock, time::Duration};

use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use prometheus::{
    IntCounter, IntCounterVec, IntGauge, TextEncoder, register_int_counter, register_int_counter_vec,
    register_int_gauge,
};
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::debug;

use crate::{failure::Kind, pacing::CallError};

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

pub static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| Metrics::register().expect("the names are valid and distinct"));

pub struct Metrics {
    pub leader: IntGauge,
    pub pods: IntGauge,
    failures: IntCounter,
    causes: IntCounterVec,
    pub questions: IntCounter,
    pub watch_errors: IntCounter,
    pub dropped_events: IntCounter,
    writes: IntCounterVec,
}

#[derive(Clone, Copy)]
pub enum Target {
    Revision,
    Deployment,
    Event,
}

const TARGETS: [&str; 3] = ["revision", "deployment", "event"];
const RESULTS: [&str; 3] = ["success", "conflict", "error"];

impl Metrics {
    fn register() -> prometheus::Result<Self> {
        let writes =
            register_int_counter_vec!("anteroom_controller_writes_total", "Writes to the API", &["target", "result"])?;
        for labels in TARGETS.into_iter().flat_map(|target| RESULTS.map(|result| [target, result])) {
            writes.with_label_values(&labels);
        }
        let causes = register_int_counter_vec!(
            "anteroom_controller_failure_causes_total",
            "Container failures, by cause",
            &["cause"]
        )?;
        for kind in Kind::ALL {
            causes.with_label_values(&[kind.label()]);
        }
        Ok(Self {
            causes,
            questions: register_int_counter!(
                "anteroom_controller_questions_total",
                "Sidecars asked why their app is not ready"
            )?,
            leader: register_int_gauge!("anteroom_controller_leader", "1 on the replica that acts")?,
            pods: register_int_gauge!("anteroom_controller_pods", "Pods of Revisions that are followed")?,
            failures: register_int_counter!("anteroom_controller_failures_total", "Container failures seen")?,
            watch_errors: register_int_counter!("anteroom_controller_watch_errors_total", "Failed lists and watches")?,
            dropped_events: register_int_counter!("anteroom_controller_dropped_events_total", "Events given up on")?,
            writes,
        })
    }

    pub fn count_failure(&self, kind: Kind) {
        self.failures.inc();
        self.causes.with_label_values(&[kind.label()]).inc();
    }

    pub fn count_write<T>(&self, target: Target, result: Result<T, CallError>) -> Result<T, CallError> {
        let [success, conflict, error] = RESULTS;
        let label = match &result {
            Ok(_) => success,
            Err(failed) if failed.code() == Some(409) => conflict,
            Err(_) => error,
        };
        self.writes.with_label_values(&[TARGETS[target as usize], label]).inc();
        result
    }
}

pub fn serve(listener: TcpListener) {
    LazyLock::force(&METRICS);
    tokio::spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            if connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            let stream = match listener.accept().await {
                Ok((stream, _)) => TokioIo::new(stream),
                Err(error) => {
                    debug!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            connections.spawn(async {
                let serving = http1::Builder::new().keep_alive(false).serve_connection(stream, service_fn(respond));
                let result = timeout(CONNECTION_TIMEOUT, serving).await;
                if !matches!(result, Ok(Ok(()))) {
                    debug!("a connection to the metrics port has failed: {result:?}");
                }
            });
        }
    });
}

/// The health route does not depend on the API server, since restarting the controller would not bring that back.
async fn respond(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let (status, body) = match request.uri().path() {
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/metrics" => match TextEncoder::new().encode_to_string(&prometheus::gather()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        },
        _ => (StatusCode::NOT_FOUND, "not found\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    Ok(response)
}
