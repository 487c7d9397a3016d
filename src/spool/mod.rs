//! Reading a body ahead of its reader: into memory, and past that into a temporary file.
//!
//! The bytes are always in this order: the unread part of the file, what is being written to it, and then memory. Nothing
//! is lost when there is no room. The rest of the body just stays with its source.

mod disk;
mod pieces;
#[cfg(test)]
mod tests;

use std::{
    io,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tracing::warn;

pub use self::disk::Disk;
use self::{disk::TempFile, pieces::Pieces};
use crate::{
    budget::{Budget, Kept, MIN_READ},
    message::{Body, BodyError, Frame, Headers},
};

/// The most that one body keeps in memory.
pub const MAX_IN_MEMORY: usize = 1024 * 1024;

pub struct Spool {
    budget: &'static Budget,
    /// `None` if there is none to use, or once it has failed.
    disk: Option<&'static Disk>,
    max_in_memory: usize,
    file: Option<Box<Spilled>>,
    memory: Pieces,
    /// All of that while there is no file. With one, memory is only passed through.
    kept: Kept,
    trailers: Option<Box<Headers>>,
    /// What has been taken from memory since `mark`.
    taken: Option<Vec<Frame>>,
}

/// The part of a body that is in a file. It has one operation at a time, which holds the file meanwhile.
struct Spilled {
    idle: Option<TempFile>,
    operation: Option<JoinHandle<(TempFile, Completed)>>,
    /// A write counts from its start, and is taken off again if it fails.
    written: u64,
    read: u64,
    /// A read's offset and result, until it is asked for.
    fetched: Option<(u64, io::Result<Bytes>)>,
}

enum Completed {
    Write(Pieces, io::Result<()>),
    Read(u64, io::Result<Bytes>),
}

impl Spool {
    pub fn new(budget: &'static Budget, disk: Option<&'static Disk>) -> Self {
        Self {
            budget,
            disk,
            max_in_memory: MAX_IN_MEMORY,
            file: None,
            memory: Pieces::default(),
            kept: budget.keep(),
            trailers: None,
            taken: None,
        }
    }

    /// For a body that is not read until it is whole. One that will need a file need not take memory first.
    pub fn expecting(mut self, length: Option<u64>) -> Self {
        if length > Some(MAX_IN_MEMORY as u64) {
            self.max_in_memory = 0;
        }
        self
    }

    /// The bytes that have not been taken.
    pub fn len(&self) -> u64 {
        self.file.as_ref().map_or(0, |file| file.written - file.read) + self.memory.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0 && self.trailers.is_none()
    }

    pub fn has_trailers(&self) -> bool {
        self.trailers.is_some()
    }

    /// Ready when the source has ended, or when there is no room for more of it.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, source: &mut impl Body) -> Poll<Result<(), BodyError>> {
        while !source.is_end() {
            let has_room = self.poll_room(cx);
            self.count_kept();
            if has_room != Poll::Ready(true) {
                source.drive(cx);
                return has_room.map(|_| Ok(()));
            }
            match ready!(source.poll_frame(cx))? {
                Some(Frame::Data(data)) => self.memory.push(data, self.budget),
                Some(Frame::Trailers(trailers)) => self.trailers = Some(trailers),
                None => break,
            }
        }
        self.count_kept();
        Poll::Ready(Ok(()))
    }

    fn count_kept(&mut self) {
        self.kept.set(if self.file.is_none() { self.memory.len() } else { 0 });
    }

    /// Whether another frame may be taken in. It is pending while the disk is making room.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if self.file.is_none() {
            let allowed = if self.budget.free_of_half() > 0 { self.max_in_memory } else { 0 };
            if self.memory.len() < allowed.max(MIN_READ) {
                return Poll::Ready(true);
            }
        }
        while self.poll_idle(cx).is_ready() {
            if self.memory.len() == 0 {
                return Poll::Ready(true);
            }
            if !self.begin_write() {
                return Poll::Ready(false);
            }
        }
        // The next write gathers meanwhile.
        if self.memory.len() < self.budget.read_size() { Poll::Ready(true) } else { Poll::Pending }
    }

    /// Moves all that is in memory to the file. Returns false if the disk has no place for it.
    fn begin_write(&mut self) -> bool {
        let Some(disk) = self.disk else { return false };
        let existing = self.file.as_mut().and_then(|spilled| spilled.idle.take());
        let Some(mut file) = existing.or_else(|| disk.file()) else { return false };
        if !file.reserve(self.memory.len()) {
            if let Some(spilled) = &mut self.file {
                spilled.idle = Some(file);
            }
            return false;
        }
        let spilled = self.file.get_or_insert_with(|| {
            Box::new(Spilled { idle: None, operation: None, written: 0, read: 0, fetched: None })
        });
        let pieces = std::mem::take(&mut self.memory);
        let offset = spilled.written;
        spilled.written += pieces.len() as u64;
        spilled.operation = Some(file.operate(move |file| {
            let result = file.write_at(pieces.iter(), offset);
            // Kept only to be put back, so that memory is free as soon as it can be.
            Completed::Write(if result.is_ok() { Pieces::default() } else { pieces }, result)
        }));
        true
    }

    /// Ready when the file has no operation.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(spilled) = &mut self.file else { return Poll::Ready(()) };
        let Some(operation) = &mut spilled.operation else { return Poll::Ready(()) };
        let (file, completed) = ready!(operation.poll_unpin(cx)).unwrap_or_else(crate::resume_panic);
        match completed {
            Completed::Read(offset, result) => spilled.fetched = Some((offset, result)),
            Completed::Write(_, Ok(())) => {}
            Completed::Write(pieces, Err(error)) => {
                warn!("a body streams, since it cannot be buffered in {}: {error}", file.folder().display());
                spilled.written -= pieces.len() as u64;
                self.memory.prepend(pieces);
                self.disk = None;
            }
        }
        spilled.idle = Some(file);
        spilled.operation = None;
        Poll::Ready(())
    }

    /// `None` when it is empty for now.
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Frame>>> {
        if self.file.is_some()
            && let Some(data) = ready!(self.poll_file(cx))?
        {
            return Poll::Ready(Ok(Some(Frame::Data(data))));
        }
        let frame = self.memory.pop().map(Frame::Data).or_else(|| self.trailers.take().map(Frame::Trailers));
        self.count_kept();
        if let (Some(taken), Some(frame)) = (&mut self.taken, &frame) {
            taken.push(frame.clone());
        }
        Poll::Ready(Ok(frame))
    }

    fn poll_file(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            let is_idle = self.poll_idle(cx).is_ready();
            let Some(spilled) = &mut self.file else { return Poll::Ready(Ok(None)) };
            // A read that began before a rewind has another offset.
            if let Some((_, result)) = spilled.fetched.take().filter(|(offset, _)| *offset == spilled.read) {
                let data = result?;
                spilled.read += data.len() as u64;
                return Poll::Ready(Ok(Some(data)));
            }
            if !is_idle {
                return Poll::Pending;
            }
            let offset = spilled.read;
            let left = spilled.written - spilled.read;
            let Some(file) = spilled.idle.take_if(|_| left > 0) else {
                // The reader has caught up, so the file's space goes back.
                self.file.take_if(|_| self.taken.is_none());
                return Poll::Ready(Ok(None));
            };
            let length = left.min(self.budget.read_size() as u64) as usize;
            let buffer = self.budget.lend(length);
            spilled.operation =
                Some(file.operate(move |file| Completed::Read(offset, file.read_at(buffer, offset, length))));
        }
    }

    /// From now on it keeps what is taken. Call it only when nothing has been taken yet, or after `rewind`.
    pub fn mark(&mut self) {
        self.taken = Some(Vec::new());
    }

    pub fn unmark(&mut self) {
        self.taken = None;
        self.file.take_if(|file| file.read == file.written);
    }

    /// Goes back to the start. Returns false without a mark.
    pub fn rewind(&mut self) -> bool {
        let Some(taken) = self.taken.take() else { return false };
        if let Some(file) = &mut self.file {
            file.read = 0;
        }
        for frame in taken.into_iter().rev() {
            match frame {
                Frame::Data(data) => self.memory.push_front(data),
                Frame::Trailers(trailers) => self.trailers = Some(trailers),
            }
        }
        true
    }
}
