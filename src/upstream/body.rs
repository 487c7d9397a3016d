//! A request body on its way to the app, which can be held back, and sent again from a bounded copy.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use http::HeaderMap;
use hyper::body::{Body as _, Frame, SizeHint};

use crate::net::{
    body::{Body, BodyError, Buffers, Chunk, Direction, Flow, Source},
    budget::{BUDGET, Budget, Charge, Priority},
    http2::STREAM_WINDOW,
};

/// An app that ignores a stream grants it no window. With the default one, we have taken less than this by then: its
/// window, our own, and the little that a body hands out ahead.
const MAX_COPY_BYTES: usize = 144 * 1024;
/// A stalled upload keeps its copy, so all copies together get only this fraction of the budget, and at most 8 MiB.
const COPIES_DIVISOR: usize = 32;
static COPIES: Budget = Budget::new(8 * 1024 * 1024);

/// Most requests have no body, and cost no allocation here.
#[derive(Default)]
pub struct RequestBody(Option<Box<Inner>>);

struct Inner {
    body: Body,
    /// Nothing is read before this resolves.
    gate: Option<BoxFuture<'static, ()>>,
    /// What `rewind` has put back.
    returned: VecDeque<Frame<Bytes>>,
    copy: Option<Copy>,
}

/// All that has been read since `keep_copy`.
struct Copy {
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    /// `None` for a body that fits within its request's own charge.
    charges: Option<[Charge; 2]>,
}

impl Copy {
    /// Returns false if it does not fit.
    fn add(&mut self, frame: &Frame<Chunk>) -> bool {
        let data = frame.data_ref().map_or(&[][..], Buf::chunk);
        let size = self.data.len() + data.len();
        let is_granted = |charges: &[Charge; 2]| {
            COPIES.used() < BUDGET.limit() / COPIES_DIVISOR
                && charges.iter().all(|charge| charge.try_grow(size, Priority::Low).is_ok())
        };
        let fits = size <= MAX_COPY_BYTES && self.charges.as_ref().is_none_or(is_granted);
        if fits {
            self.data.extend_from_slice(data);
            self.trailers = frame.trailers_ref().cloned();
        }
        fits
    }
}

impl RequestBody {
    pub fn new(source: Source, buffers: &Arc<Buffers>) -> Self {
        Self((!source.is_end_stream()).then(|| {
            let body = Body::new(source, Arc::clone(buffers), Direction::Request);
            Box::new(Inner { body, gate: None, returned: VecDeque::new(), copy: None })
        }))
    }

    pub fn is_absent(&self) -> bool {
        self.0.is_none()
    }

    /// Whether all of it is known to fit in one stream's window.
    pub fn is_small(&self) -> bool {
        self.size_hint().exact().is_some_and(|size| size <= u64::from(STREAM_WINDOW) + 1)
    }

    pub(super) fn flow(&self) -> Option<&Flow> {
        self.0.as_ref().map(|inner| inner.body.flow())
    }

    pub fn hold_until(&mut self, gate: impl Future<Output = ()> + Send + 'static) {
        if let Some(inner) = &mut self.0 {
            inner.gate = Some(Box::pin(gate));
        }
    }

    /// Waits for something, and meanwhile takes in what an HTTP/2 client sends.
    pub async fn reading_ahead<T>(&mut self, waiting: impl Future<Output = T>) -> T {
        let mut waiting = pin!(waiting);
        poll_fn(|cx| {
            self.0.iter_mut().for_each(|inner| inner.body.read_ahead(cx));
            waiting.as_mut().poll(cx)
        })
        .await
    }

    pub(super) fn keep_copy(&mut self) {
        let is_small = self.is_small();
        if let Some(inner) = &mut self.0 {
            let charges = (!is_small).then(|| [COPIES.charge(), BUDGET.charge()]);
            inner.copy = Some(Copy { data: Vec::new(), trailers: None, charges });
        }
    }

    pub(super) fn drop_copy(&mut self) {
        self.0.iter_mut().for_each(|inner| inner.copy = None);
    }

    /// Goes back to where `keep_copy` was called. Returns false if the copy has outgrown its bound.
    pub(super) fn rewind(&mut self) -> bool {
        let Some(inner) = &mut self.0 else { return true };
        let Some(Copy { data, trailers, .. }) = inner.copy.take() else { return false };
        let data = (!data.is_empty()).then(|| Frame::data(data.into()));
        for frame in trailers.map(Frame::trailers).into_iter().chain(data) {
            inner.returned.push_front(frame);
        }
        true
    }
}

impl hyper::body::Body for RequestBody {
    type Data = Chunk;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, BodyError>>> {
        let Some(inner) = &mut self.0 else { return Poll::Ready(None) };
        if let Some(gate) = &mut inner.gate {
            ready!(gate.as_mut().poll(cx));
            inner.gate = None;
        }
        let next = match inner.returned.pop_front() {
            Some(frame) => Some(frame.map_data(|bytes| inner.body.chunk(bytes))),
            None => ready!(Pin::new(&mut inner.body).poll_frame(cx)).transpose()?,
        };
        if let Some(frame) = &next {
            inner.copy.take_if(|copy| !copy.add(frame));
        }
        Poll::Ready(next.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|inner| inner.returned.is_empty() && inner.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let Some(inner) = &self.0 else { return SizeHint::with_exact(0) };
        let returned: usize = inner.returned.iter().filter_map(Frame::data_ref).map(Bytes::len).sum();
        let exact = inner.body.size_hint().exact().and_then(|rest| rest.checked_add(returned as u64));
        exact.map(SizeHint::with_exact).unwrap_or_default()
    }
}
