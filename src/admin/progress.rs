//! Telling a client how its deploy, rollback or change of shares goes.

use bytes::Bytes;
use tokio::sync::mpsc;

use super::messages::{DeployEvent, Outcome};
use crate::revision::{Deployment, Progress, Refused, Start, StatusStore, Until};

/// Waits for the result alone.
pub async fn outcome(begun: Result<Deployment, Refused>, until: Until, store: &StatusStore) -> Outcome {
    let mut deployment = match begun {
        Ok(deployment) => deployment,
        Err(refused) => return Outcome::refused(&refused),
    };
    loop {
        if let Progress::Ended(verdict) = deployment.next(until).await {
            return Outcome::new(&deployment, &verdict, &store.snapshot());
        }
    }
}

/// A line of JSON for each `DeployEvent`. The deploy goes on if the client leaves.
pub fn events(begun: Result<Deployment, Refused>, until: Until, store: &'static StatusStore) -> mpsc::Receiver<Bytes> {
    let (events, lines) = mpsc::channel(16);
    tokio::spawn(async move { narrate(begun, until, store, &events).await });
    lines
}

async fn narrate(
    begun: Result<Deployment, Refused>,
    until: Until,
    store: &StatusStore,
    events: &mpsc::Sender<Bytes>,
) -> Option<()> {
    let send = async |event: DeployEvent| {
        events.send([serde_json::to_vec(&event).ok()?, b"\n".into()].concat().into()).await.ok()
    };
    let printed = |bytes: Bytes| DeployEvent::Output(String::from_utf8_lossy(&bytes).into());
    let mut deployment = match begun {
        Ok(deployment) => deployment,
        Err(refused) => return send(DeployEvent::Outcome(Outcome::refused(&refused))).await,
    };
    let mut output = None;
    if let Some(Start { id, displaces, output: following }) = deployment.start.take() {
        let spec = store.snapshot().revision(id).and_then(|view| view.spec.clone());
        let folder = spec.map(|spec| spec.folder.display().to_string()).unwrap_or_default();
        send(DeployEvent::Started { revision: id.to_string(), displaces, folder }).await?;
        output = Some(following);
    }
    loop {
        let progress = tokio::select! {
                    biased;
                    progress = deployment.next(until) => progress,
                    () = events.closed() => return None,
                    Some(piece) = async { Some(output.as_mut()?.next().await) } => {
        send(printed(piece)).await?;
                        continue;
                    }
                };
        // Once the revision has traffic, its output is about requests, and no longer about its start.
        if let Some(rest) = output.take_if(|_| !matches!(progress, Progress::Waiting(_))) {
            for piece in rest.into_backlog() {
                send(printed(piece)).await?;
            }
        }
        match progress {
            Progress::Waiting(cause) => send(DeployEvent::Waiting(cause)).await?,
            Progress::Watched(percent, time) => {
                let revision = deployment.id.to_string();
                let seconds = time.as_secs_f64();
                send(DeployEvent::Watched { revision, percent, seconds }).await?;
            }
            Progress::Passed(verdict) => {
                send(DeployEvent::Passed { revision: deployment.id.to_string(), verdict }).await?
            }
            Progress::Ended(verdict) => {
                return send(DeployEvent::Outcome(Outcome::new(&deployment, &verdict, &store.snapshot()))).await;
            }
        }
    }
}
