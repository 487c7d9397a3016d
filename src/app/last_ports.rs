//! The ports that folders had last time in place of the default ones, in a file of the user's.
//!
//! It is only a preference, so a file that cannot be read counts as empty. All of this blocks on the disk.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, Seek, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tracing::debug;

const MAX_FOLDERS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Purpose {
    Serving,
    Admin,
}

pub type Ports = BTreeMap<Purpose, u16>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub folder: PathBuf,
    pub ports: Ports,
}

fn path() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("anteroom/ports"))
}

fn parse(file: &File) -> Vec<Entry> {
    serde_json::from_reader(io::BufReader::new(file))
        .inspect_err(|error| debug!("no last ports: {error}"))
        .unwrap_or_default()
}

pub fn read() -> Vec<Entry> {
    let reading = || {
        let file = File::open(path().ok_or(io::ErrorKind::NotFound)?)?;
        file.lock_shared()?;
        io::Result::Ok(parse(&file))
    };
    reading().inspect_err(|error| debug!("no last ports: {error}")).unwrap_or_default()
}

/// Under a lock, since a project's apps are often started together.
pub fn write(folder: &Path, ports: Ports) -> io::Result<()> {
    let path = path().ok_or(io::ErrorKind::NotFound)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
    let mut file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
    file.lock()?;
    let mut entries = parse(&file);
    entries.retain(|entry| entry.folder != folder && fs::exists(&entry.folder).unwrap_or(true));
    if !ports.is_empty() {
        entries.insert(0, Entry { folder: folder.into(), ports });
    }
    entries.truncate(MAX_FOLDERS);
    let json = serde_json::to_vec_pretty(&entries)?;
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(&json)
}
