//! The state file on disk. Every function here blocks on the file system.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use tracing::debug;

use super::{State, format};

// The app may keep files of its own in the same folder.
const STATE: &str = "anteroom.json";
const DRAFT: &str = "anteroom.json.new";
const LOCK: &str = "anteroom.lock";

/// No other anteroom can open the same folder until this is dropped.
pub struct StateFile {
    folder: PathBuf,
    _lock: File,
}

impl StateFile {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let cannot_use = || format!("cannot use the state folder {}", folder.display());
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot_use)?;
        let lock = private().create(true).truncate(false).open(folder.join(LOCK)).with_context(cannot_use)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { folder: folder.canonicalize().with_context(cannot_use)?, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!("{}: another anteroom has it; give each its own", cannot_use()),
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot_use),
        }
    }

    pub fn owns(folder: &Path, path: &Path) -> bool {
        [STATE, DRAFT, LOCK].iter().any(|name| folder.join(name) == path)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(STATE)
    }

    /// `None` if nothing has been stored yet.
    pub(in crate::revision) fn read(&self) -> anyhow::Result<Option<State>> {
        let state = match fs::read(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(Into::into).and_then(|bytes| format::decode(&bytes)),
        };
        state.map(Some).with_context(|| format!("cannot resume from {}", self.path().display()))
    }

    /// Whenever the machine stops, the file is either the old one or the new one, and whole.
    pub(in crate::revision) fn write(&self, state: &State) -> io::Result<()> {
        self.write_stepwise(state, || {}).inspect_err(|_| self.remove_draft())
    }

    /// `after_step` is for the test that kills the process at each of them.
    pub(super) fn write_stepwise(&self, state: &State, mut after_step: impl FnMut()) -> io::Result<()> {
        let bytes = format::encode(state)?;
        let draft = self.folder.join(DRAFT);
        self.remove_draft();
        after_step();
        let mut file = private().create_new(true).open(&draft)?;
        after_step();
        file.write_all(&bytes)?;
        after_step();
        file.sync_all()?;
        after_step();
        fs::rename(draft, self.path())?;
        after_step();
        File::open(&self.folder)?.sync_all()
    }

    fn remove_draft(&self) {
        if let Err(error) = fs::remove_file(self.folder.join(DRAFT))
            && error.kind() != io::ErrorKind::NotFound
        {
            debug!("cannot remove a draft of the state file: {error}");
        }
    }
}

/// The state holds the app's variables.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}
