//! The part of a body that waits in memory.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::budget::{Budget, Buffer, USUAL_READ};

/// Large pieces keep the buffers that they were read into. Small ones are merged, since each would hold a whole buffer.
#[derive(Default)]
pub struct Pieces {
    closed: VecDeque<Bytes>,
    /// The piece that is being filled, which follows the closed ones.
    open: Option<Buffer>,
    len: usize,
}

impl Pieces {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.closed.iter().map(|piece| &piece[..]).chain(self.open.as_deref())
    }

    pub fn push(&mut self, data: Bytes, budget: &'static Budget) {
        let is_first = self.len == 0;
        self.len += data.len();
        // Most bodies come in one piece, which is not worth a copy.
        if is_first || data.len() >= USUAL_READ {
            self.close();
            return self.closed.push_back(data);
        }
        let open = self.open.get_or_insert_with(|| budget.lend(0));
        open.extend(&data);
        if open.len() >= USUAL_READ {
            self.close();
        }
    }

    pub fn push_front(&mut self, data: Bytes) {
        self.len += data.len();
        self.closed.push_front(data);
    }

    pub fn prepend(&mut self, mut earlier: Self) {
        earlier.close();
        for piece in earlier.closed.into_iter().rev() {
            self.push_front(piece);
        }
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        let piece = self.closed.pop_front().or_else(|| self.open.take().map(Buffer::freeze))?;
        self.len -= piece.len();
        Some(piece)
    }

    fn close(&mut self) {
        if let Some(open) = self.open.take() {
            self.closed.push_back(open.freeze());
        }
    }
}
