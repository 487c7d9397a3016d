//! Temporary files for bodies, and the limit that they share.

use std::{
    fs::{File, Permissions},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use rustix::process::{Resource, getrlimit};
use tokio::{sync::Semaphore, task::JoinHandle};

use crate::{
    budget::{Budget, Buffer, Charge},
    net::{Descriptor, Descriptors},
    platform,
};

/// The other threads for blocking work stay free, so that a slow disk cannot hold up a restart of the app.
const MAX_OPERATIONS: usize = 4;

pub struct Disk {
    folder: PathBuf,
    limit: u64,
    used: AtomicU64,
    /// The kernel kills a process that writes past `ulimit -f`.
    max_file_bytes: u64,
    /// Set if the folder is really memory.
    budget: Option<&'static Budget>,
    operations: Semaphore,
}

impl Disk {
    pub fn new(folder: PathBuf, limit: u64, budget: &'static Budget) -> &'static Self {
        crate::forever(Self {
            limit,
            used: AtomicU64::new(0),
            max_file_bytes: getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX),
            budget: platform::is_in_memory(&folder).then_some(budget),
            operations: Semaphore::new(MAX_OPERATIONS),
            folder,
        })
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The file is created at its first write. `None` if there is no descriptor to spare.
    pub(super) fn file(&'static self) -> Option<TempFile> {
        let descriptor = Descriptors::get().for_file()?;
        let share = Share { disk: self, bytes: 0, memory: self.budget.map(|budget| budget.charge(0)) };
        Some(TempFile { disk: self, held: Some((share, descriptor)), file: None })
    }
}

/// The file has no name, so it is gone when it is closed, however anteroom ends.
pub(super) struct TempFile {
    disk: &'static Disk,
    /// Taken only by the drop.
    held: Option<(Share, Descriptor)>,
    file: Option<File>,
}

/// A file's part of the limit, given back on drop.
struct Share {
    disk: &'static Disk,
    bytes: u64,
    memory: Option<Charge>,
}

impl Share {
    /// A file may be only as large as what is still free. So one body takes half at most, and leaves the next some too.
    fn grow(&mut self, more: usize) -> bool {
        let disk = self.disk;
        let size = self.bytes + more as u64;
        let take = |used: u64| Some(used + more as u64).filter(|used| size <= disk.limit.saturating_sub(*used));
        let has_memory = |charge: &Charge| charge.bytes() + more <= charge.budget().free_of_half();
        if size > disk.max_file_bytes
            || !self.memory.as_ref().is_none_or(has_memory)
            || disk.used.fetch_update(Relaxed, Relaxed, take).is_err()
        {
            return false;
        }
        self.bytes = size;
        if let Some(charge) = &mut self.memory {
            charge.set(charge.bytes() + more);
        }
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.disk.used.fetch_sub(self.bytes, Relaxed);
    }
}

impl TempFile {
    pub fn folder(&self) -> &Path {
        &self.disk.folder
    }

    /// Has to come before each write.
    pub fn reserve(&mut self, bytes: usize) -> bool {
        self.held.as_mut().is_some_and(|(share, _)| share.grow(bytes))
    }

    /// Runs the operation off the event loop, and then gives the file back.
    pub fn operate<T: Send + 'static>(
        mut self,
        operation: impl FnOnce(&mut Self) -> T + Send + 'static,
    ) -> JoinHandle<(Self, T)> {
        let disk = self.disk;
        tokio::spawn(async move {
            let _turn = disk.operations.acquire().await;
            crate::unblock(move || {
                let result = operation(&mut self);
                (self, result)
            })
            .await
        })
    }

    pub fn write_at<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>, mut offset: u64) -> io::Result<()> {
        let file = self.open()?;
        for piece in pieces {
            file.write_all_at(piece, offset)?;
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// At least one byte, and at most `length`.
    pub fn read_at(&mut self, mut buffer: Buffer, offset: u64, length: usize) -> io::Result<Bytes> {
        match rustix::io::pread(self.open()?, buffer.spare_capacity(), offset)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            read => Ok(buffer.freeze().slice(..read.min(length))),
        }
    }

    fn open(&mut self) -> io::Result<&File> {
        match &mut self.file {
            Some(file) => Ok(file),
            unopened => {
                let file = tempfile::tempfile_in(&self.disk.folder)?;
                file.set_permissions(Permissions::from_mode(0o600))?;
                Ok(unopened.insert(file))
            }
        }
    }
}

impl Drop for TempFile {
    /// Closing a large file frees all of its pages, which takes too long for the event loop.
    fn drop(&mut self) {
        let (Some(file), held, disk) = (self.file.take(), self.held.take(), self.disk) else { return };
        tokio::spawn(async move {
            let _turn = disk.operations.acquire().await;
            crate::unblock(move || drop((file, held))).await;
        });
    }
}
