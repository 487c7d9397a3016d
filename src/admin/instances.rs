//! Finding this user's running instances by their control sockets, and talking to one.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::ensure;
use futures_util::future::join_all;
use http::{Request, header::HOST};
use rustix::process::geteuid;
use tokio::{net::UnixStream, time::timeout};
use tracing::debug;

use super::{INSTANCE_PATH, documents::Description};
use crate::client;

const MAX_DESCRIPTION_BYTES: usize = 1024 * 1024;
/// An instance that has been suspended answers nothing.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn folder() -> PathBuf {
    let usable = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|folder| is_ours(folder));
    usable
        .map_or_else(|| std::env::temp_dir().join(format!("anteroom-{}", geteuid().as_raw())), |it| it.join("anteroom"))
}

/// After `su`, the variable still names the other user's folder.
fn is_ours(folder: &Path) -> bool {
    folder.is_absolute() && folder.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw())
}

/// Anybody could have made a folder of that name in `/tmp` first.
pub(super) fn is_private(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw() && it.mode() & 0o077 == 0)
}

pub async fn connect(socket: &Path) -> anyhow::Result<UnixStream> {
    let stream = UnixStream::connect(socket).await?;
    // The path may have come from whoever has the admin port, and a deploy's variables are secret.
    let owner = stream.peer_cred()?.uid();
    ensure!(owner == geteuid().as_raw() || geteuid().is_root(), "it belongs to user {owner}");
    Ok(stream)
}

/// By serving port. Sockets that a killed instance has left are removed on the way.
pub async fn list() -> Vec<Description> {
    let entries = Some(folder()).filter(|folder| is_private(folder)).and_then(|folder| fs::read_dir(folder).ok());
    let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
    let sockets = paths.filter(|path| path.extension().is_some_and(|it| it == "sock"));
    let mut found: Vec<_> = join_all(sockets.map(describe)).await.into_iter().flatten().collect();
    found.sort_by_key(|description| description.instance.listen.port());
    found
}

async fn describe(socket: PathBuf) -> Option<Description> {
    let asking = async {
        let request = Request::get(INSTANCE_PATH).header(HOST, "localhost").body("".into())?;
        let mut response = client::send_over(connect(&socket).await?, request).await?;
        anyhow::Ok(serde_json::from_slice(
            &client::collect(response.body_mut(), MAX_DESCRIPTION_BYTES).await?.to_bytes(),
        )?)
    };
    let error = match timeout(DESCRIBE_TIMEOUT, asking).await.ok()? {
        Ok(description) => return Some(description),
        Err(error) => error,
    };
    debug!("{} gave no description: {error:#}", socket.display());
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
        fs::remove_file(&socket).unwrap_or_else(|error| debug!("cannot remove {}: {error}", socket.display()));
    }
    None
}
