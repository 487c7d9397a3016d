//! Telling a client how its deploy or rollback goes.

use bytes::Bytes;
use tokio::sync::{broadcast::error::RecvError, mpsc};

use super::documents::{DeployEvent, Outcome};
use crate::{
    health::{Reason, Verdict},
    revision::{Deployment, Refused, Start},
};

/// Waits for the verdict alone.
pub async fn outcome(begun: Result<Deployment, Refused>) -> Outcome {
    let (name, verdict, warning) = match begun {
        Ok(Deployment { id, verdict, warning, .. }) => (id.to_string(), verdict.await.ok(), warning),
        Err(Refused::ShuttingDown) => (String::new(), None, None),
        Err(refused) => (String::new(), Some(Verdict::fails(Reason::RevisionFailed, refused.to_string())), None),
    };
    Outcome::new(name, verdict, warning)
}

/// A line of JSON for each `DeployEvent`. The deploy goes on if the client leaves.
pub fn events(begun: Result<Deployment, Refused>) -> mpsc::Receiver<Bytes> {
    let (events, lines) = mpsc::channel(16);
    tokio::spawn(narrate(begun, events));
    lines
}

async fn narrate(mut begun: Result<Deployment, Refused>, events: mpsc::Sender<Bytes>) -> Option<()> {
    let send = async |event: DeployEvent| {
        events.send([serde_json::to_vec(&event).ok()?, b"\n".into()].concat().into()).await.ok()
    };
    let started = begun.as_mut().ok().and_then(|deployment| Some((deployment.id, deployment.start.take()?)));
    let mut outcome = std::pin::pin!(outcome(begun));
    let Some((id, Start { displaces, mut output })) = started else {
        return send(DeployEvent::Outcome(outcome.await)).await;
    };
    let printed = |bytes: Bytes| DeployEvent::Output(String::from_utf8_lossy(&bytes).into());
    send(DeployEvent::Started { revision: id.to_string(), displaces }).await?;
    let mut is_printing = true;
    let outcome = loop {
        tokio::select! {
            biased;
            outcome = &mut outcome => break outcome,
            () = events.closed() => return None,
            piece = output.recv(), if is_printing => match piece {
                Ok(bytes) => send(printed(bytes)).await?,
                Err(RecvError::Lagged(_)) => send(printed("\n[some output was skipped]\n".into())).await?,
                Err(RecvError::Closed) => is_printing = false,
            },
        }
    };
    for _ in 0..output.len() {
        if let Ok(bytes) = output.try_recv() {
            send(printed(bytes)).await?;
        }
    }
    send(DeployEvent::Outcome(outcome)).await
}
