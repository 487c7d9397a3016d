//! `deploy --before`: a command that has to succeed before its revision starts.

use std::{ffi::OsString, sync::Arc};

use tokio_util::sync::CancellationToken;

use crate::{
    discovery::ports::Reservation,
    health::{Message, Reason, Verdict},
    process::{Output, Spec},
    supervisor::Shared,
    unblock,
};

/// The command has no deadline, since a migration that is cut short can do more harm than one that takes long.
pub async fn run(
    script: OsString,
    spec: Arc<Spec>,
    output: Arc<Output>,
    shared: &'static Shared,
    stop: CancellationToken,
) -> Verdict {
    let spawning = unblock(move || {
        let spec = Spec::clone(&spec).running(vec!["sh".into(), "-c".into(), script]);
        let port = Reservation::new()?;
        shared.launcher.spawn(&spec, port.port(), &[], &output).map(|child| (child, port))
    });
    let (mut child, _port) = match spawning.await {
        Ok(started) => started,
        Err(error) => return Verdict::fails(Reason::BeforeCommandFailed, format!("cannot run --before: {error}")),
    };
    stop.run_until_cancelled(child.ended()).await;
    child.stop(shared.settings.stop_timeout).await;
    match child.exit().await {
        exit if exit.code == 0 => Verdict::holds(),
        exit => {
            let summary = format!("the --before command exited with code {}", exit.code);
            Verdict::fails(Reason::BeforeCommandFailed, Message::with_output(summary, &exit.output))
        }
    }
}
