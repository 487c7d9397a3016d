//! Asking the sidecars of pods that are overdue why their apps are not ready.

use std::{net::IpAddr, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, future::join_all, stream};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tracing::debug;

use crate::{
    metrics::METRICS,
    replicas::{Question, Replicas},
    resources::Revision,
    unready::{Cause, SidecarAnswer},
};

/// Knative reserves it for the sidecar's drain hook, so no app has it.
const PORT: u16 = 8022;
const PATH: &str = "/anteroom/unready";
const MAX_ANSWER_BYTES: usize = 4096;
/// A NetworkPolicy drops the packets, so that is how long a round takes behind one.
const TIMEOUT: Duration = Duration::from_secs(1);
const ROUND_PAUSE: Duration = Duration::from_millis(500);
/// With the pause, at most 200 a second, however many pods there are.
const PER_ROUND: usize = 100;

/// The Revisions whose cause has changed. It asks for as long as it is polled.
pub fn changes(replicas: Arc<Mutex<Replicas>>) -> impl Stream<Item = ObjectRef<Revision>> {
    let round = move |()| {
        let replicas = Arc::clone(&replicas);
        async move {
            sleep(ROUND_PAUSE).await;
            let questions = replicas.lock().questions(Instant::now(), PER_ROUND);
            let answers = join_all(questions.iter().map(ask)).await;
            let mut replicas = replicas.lock();
            let answered = questions.into_iter().zip(answers);
            stream::iter(Vec::from_iter(
                answered.filter_map(|(question, told)| replicas.answer(question, told, Instant::now())),
            ))
        }
    };
    stream::repeat(()).then(round).flatten()
}

/// Go's sidecar answers 404.
async fn ask(question: &Question) -> Option<Cause> {
    let address = question.address?;
    METRICS.questions.inc();
    let answer = timeout(TIMEOUT, get(address)).await.unwrap_or_else(|late| Err(late.into()));
    answer.inspect_err(|error| debug!("pod {} gives no cause: {error:#}", question.pod)).ok()?.map(Cause::from)
}

async fn get(address: IpAddr) -> anyhow::Result<Option<SidecarAnswer>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(TcpStream::connect((address, PORT)).await?)).await?;
    let asking = async move {
        let request = Request::get(PATH).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
        let response = sender.send_request(request).await?;
        anyhow::ensure!(response.status().is_success(), "it answered {}", response.status());
        let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
        Ok(serde_json::from_slice(&body.map_err(anyhow::Error::from_boxed)?.to_bytes())?)
    };
    // The connection ends once the sender has been dropped.
    let (answer, closed) = tokio::join!(asking, connection);
    closed.unwrap_or_else(|error| debug!("the connection to {address} has failed: {error}"));
    answer
}
