//! The control socket: a Unix socket that only its owner can use, for commands that run code or end anteroom.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use rustix::process::Uid;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{
    Admin, NO_REVISIONS,
    access::is_owner,
    documents::{Command, Description, current_folders},
    instances, progress,
};
use crate::revision::Refused;

/// Room for as many arguments and variables as a process can have, in JSON.
const MAX_COMMAND_BYTES: u64 = 16 * 1024 * 1024;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 32;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// Dropping it removes the file.
pub struct ControlSocket {
    path: PathBuf,
    listener: Arc<UnixListener>,
}

impl ControlSocket {
    pub fn bind() -> anyhow::Result<Self> {
        let folder = instances::folder();
        match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.with_context(|| format!("cannot make {}", folder.display()))?,
        }
        ensure!(instances::is_private(&folder), "{} is not a folder of this user's alone", folder.display());
        let path = folder.join(format!("{}-{:04x}.sock", std::process::id(), fastrand::u16(..)));
        // Under its own name it would look stale, and be removed, for the moment before it listens.
        let draft = path.with_extension("new");
        let listener = UnixListener::bind(&draft).with_context(|| format!("cannot listen on {}", path.display()))?;
        fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
        fs::rename(draft, &path)?;
        Ok(Self { path, listener: Arc::new(listener) })
    }

    pub fn path(&self) -> String {
        self.path.display().to_string()
    }

    /// `anteroom stop` cancels `stop`.
    pub fn serve(&self, admin: &'static Admin, stop: CancellationToken) {
        let (listener, room) = (Arc::clone(&self.listener), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        tokio::spawn(async move {
            while let Ok(place) = Arc::clone(&room).acquire_owned().await {
                let Ok((stream, _)) = listener.accept().await.inspect_err(|error| debug!("control socket: {error}"))
                else {
                    sleep(ACCEPT_RETRY).await;
                    continue;
                };
                let stop = stop.clone();
                tokio::spawn(async move {
                    obey(stream, admin, stop).await.unwrap_or_else(|error| debug!("control socket: {error:#}"));
                    drop(place);
                });
            }
        });
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        fs::remove_file(&self.path).unwrap_or_else(|error| debug!("cannot remove the control socket: {error}"));
    }
}

async fn obey(mut stream: UnixStream, admin: &'static Admin, stop: CancellationToken) -> anyhow::Result<()> {
    let caller = stream.peer_cred()?.uid();
    ensure!(is_owner(Uid::from_raw(caller)), "user {caller} is not its owner");
    let mut line = Vec::new();
    timeout(COMMAND_TIMEOUT, BufReader::new((&mut stream).take(MAX_COMMAND_BYTES)).read_until(b'\n', &mut line))
        .await??;
    // serde's error could quote a variable.
    let command = serde_json::from_slice(&line).ok().context("the command is not one of ours")?;
    let begun = match (command, &admin.control) {
        (Command::Describe, _) => {
            let snapshot = admin.store.snapshot();
            let reason = snapshot.current.conditions.ready.verdict.reason;
            let state = reason.map_or("Ready".into(), |reason| reason.to_string());
            let current_folders = current_folders(&snapshot);
            let description = admin.instance.clone().map(|instance| Description { instance, state, current_folders });
            return Ok(stream.write_all(&serde_json::to_vec(&description)?).await?);
        }
        (Command::Stop, _) => {
            stream.write_all(b"\n").await?;
            stop.cancel();
            // The client learns of the exit from the kernel's closing this.
            return std::future::pending().await;
        }
        (Command::Deploy(changes), Some(control)) => control.deploy(changes).await,
        (Command::Rollback(revision), Some(control)) => control.rollback(revision).await,
        (Command::Deploy(_) | Command::Rollback(_), None) => Err(Refused::Invalid(anyhow::anyhow!(NO_REVISIONS))),
    };
    let mut events = progress::events(begun);
    while let Some(event) = events.recv().await {
        stream.write_all(&event).await?;
    }
    Ok(())
}
