//! The port that serves the sidecar's metrics and the model's together, as KServe's `qpext` image does.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{Request, Version, header::ACCEPT, uri::PathAndQuery};
use http_body_util::BodyExt;
use tokio::{sync::Semaphore, time::timeout};
use tracing::warn;

use super::exposition;
use crate::{
    client::Client,
    knative::{Identity, Variables},
    message::{Name, names::USER_AGENT},
    net::{Dialer, loopbacks},
    proxy::{Handler, ProxyRequest, document, not_found},
    telemetry::metrics::TEXT_CONTENT_TYPE,
};

const SCRAPE_TIMEOUT: Name = Name::new("X-Prometheus-Scrape-Timeout-Seconds");
/// For the model's answer. It is less if the scraper says that it will give up sooner.
const MAX_WAIT: Duration = Duration::from_secs(8);
/// Of the model's answer, and again of what it becomes with our labels.
const MAX_BYTES: usize = 8 * 1024 * 1024;
/// Enough for a pair of Prometheus servers.
static SCRAPES: Semaphore = Semaphore::const_new(2);

pub struct MergedPort {
    pub port: u16,
    model: Option<(u16, PathAndQuery)>,
}

impl MergedPort {
    pub fn read(variables: &Variables) -> anyhow::Result<Option<Self>> {
        let Some(port) = variables.parse("AGGREGATE_PROMETHEUS_METRICS_PORT")? else { return Ok(None) };
        let path = variables.get("KSERVE_CONTAINER_PROMETHEUS_METRICS_PATH").unwrap_or("/metrics");
        let path = format!("/{}", path.trim_start_matches('/')).parse();
        let path = path.context("KSERVE_CONTAINER_PROMETHEUS_METRICS_PATH")?;
        let model = variables.parse("KSERVE_CONTAINER_PROMETHEUS_METRICS_PORT")?;
        ensure!(model != Some(port), "KSERVE_CONTAINER_PROMETHEUS_METRICS_PORT is the port for the merged metrics");
        Ok(Some(Self { port, model: model.map(|port| (port, path)) }))
    }

    /// `own` gives the sidecar's metrics as text.
    pub fn handler(self, identity: &Identity, own: impl Fn() -> String + Send + Sync + 'static) -> Handler {
        let labels = [
            ("service_name", identity.service.clone()),
            ("configuration_name", identity.configuration.clone()),
            ("revision_name", identity.revision.clone()),
        ];
        let model = self.model.map(|(port, path)| (Dialer::new(loopbacks(port)), path));
        let (model, labels, own) = crate::forever((model, labels, own));
        Arc::new(move |call: ProxyRequest| {
            Box::pin(async move {
                if call.request.head.path() != b"/metrics" {
                    return Ok(call.answer(not_found()));
                }
                let mut scraped = Vec::new();
                if let Some((dialer, path)) = model {
                    let scraping = timeout(time_allowed(&call), scrape(dialer, path, head_for(&call), &mut scraped));
                    if let Err(error) = scraping.await.context("no answer in time").flatten() {
                        warn!("the model's metrics are missing or incomplete: {error:#}");
                        // The last line may have been cut, and would then hold a wrong number.
                        scraped.truncate(memchr::memrchr(b'\n', &scraped).unwrap_or(0));
                    }
                }
                let mut text = own();
                exposition::append(&mut text, &String::from_utf8_lossy(&scraped), labels, MAX_BYTES);
                Ok(call.answer(document(TEXT_CONTENT_TYPE, text)))
            })
        })
    }
}

/// A fifth of the scraper's time is left for our answer.
fn time_allowed(call: &ProxyRequest) -> Duration {
    let seconds = || str::from_utf8(call.header(SCRAPE_TIMEOUT)?).ok()?.parse::<f64>().ok().filter(|&it| it > 0.);
    let stated = seconds().and_then(|seconds| Duration::try_from_secs_f64(seconds * 0.8).ok());
    stated.map_or(MAX_WAIT, |stated| stated.min(MAX_WAIT))
}

/// The scraper's `Accept` is not passed on, since the model could then choose a format that cannot be joined with ours.
fn head_for(call: &ProxyRequest) -> http::request::Builder {
    let passed = [USER_AGENT, SCRAPE_TIMEOUT].into_iter().filter_map(|name| Some((call.header(name)?, name)));
    passed.fold(Request::builder().header(ACCEPT, "text/plain; version=0.0.4"), |head, (value, name)| {
        head.header(name.as_str(), value)
    })
}

/// What has come stays in `text` if it fails or is dropped.
async fn scrape(
    dialer: &Dialer,
    path: &PathAndQuery,
    head: http::request::Builder,
    text: &mut Vec<u8>,
) -> anyhow::Result<()> {
    let _turn = SCRAPES.acquire().await?;
    let client = Client::over(dialer.connect().await?, Version::HTTP_11);
    let url = format!("http://localhost:{}{path}", dialer.address().port());
    let mut response = client.send(head.uri(url).body(Bytes::new())?).await?;
    ensure!(response.status().is_success(), "{path} answered {}", response.status());
    while let Some(frame) = response.frame().await.transpose()? {
        text.extend_from_slice(&frame.into_data().unwrap_or_default());
        ensure!(text.len() <= MAX_BYTES, "they are larger than {} MiB", MAX_BYTES >> 20);
    }
    Ok(())
}
