//! A request body on its way to the app.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

/// Most requests have no body, and cost no allocation here.
#[derive(Default)]
pub struct RequestBody(Option<Box<Streaming>>);

struct Streaming {
    /// Nothing is read before this resolves.
    gate: Option<BoxFuture<'static, ()>>,
    read_ahead: Vec<u8>,
    /// What ended the reading ahead, other than data: trailers, an error or the end.
    held_back: Option<Option<hyper::Result<Frame<Bytes>>>>,
    rest: Incoming,
    progress: Arc<Progress>,
}

/// What the rest of the request can see of a body that another task reads.
#[derive(Default)]
pub struct Progress {
    bytes: AtomicU64,
    complete: AtomicBool,
    broken: AtomicBool,
}

impl Progress {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn is_complete(&self) -> bool {
        self.complete.load(Relaxed)
    }

    /// The client cut the body or framed it wrongly.
    pub fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }
}

impl RequestBody {
    pub fn new(body: Incoming) -> Self {
        Self((!body.is_end_stream()).then(|| {
            Box::new(Streaming {
                gate: None,
                read_ahead: Vec::new(),
                held_back: None,
                rest: body,
                progress: Arc::default(),
            })
        }))
    }

    pub fn progress(&self) -> Option<&Arc<Progress>> {
        self.0.as_ref().map(|body| &body.progress)
    }

    pub fn hold_until(&mut self, gate: impl Future<Output = ()> + Send + 'static) {
        if let Some(body) = &mut self.0 {
            body.gate = Some(Box::pin(gate));
        }
    }

    /// Reads one more piece into memory and returns its size, or `None` at the end. Cancel safe.
    pub async fn read_ahead(&mut self) -> Option<usize> {
        let body = self.0.as_mut().filter(|body| body.held_back.is_none())?;
        match body.rest.frame().await {
            Some(Ok(frame)) if frame.is_data() => {
                let data = frame.into_data().ok()?;
                body.read_ahead.extend_from_slice(&data);
                Some(data.len())
            }
            other => {
                body.held_back = Some(other);
                None
            }
        }
    }
}

/// A small body that was never sent on has usually arrived whole. Taking it shows that its connection is at rest.
impl Drop for RequestBody {
    fn drop(&mut self) {
        if self.0.as_ref().is_none_or(|body| body.gate.is_some() || body.progress.is_broken()) {
            return;
        }
        let mut cx = Context::from_waker(Waker::noop());
        // Its data, then its end.
        for _ in 0..2 {
            let is_complete = self.progress().is_none_or(|progress| progress.is_complete());
            if is_complete || !matches!(Pin::new(&mut *self).poll_frame(&mut cx), Poll::Ready(Some(Ok(_)))) {
                break;
            }
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        if let Some(gate) = &mut body.gate {
            ready!(gate.as_mut().poll(cx));
            body.gate = None;
        }
        let next = if !body.read_ahead.is_empty() {
            Some(Ok(Frame::data(std::mem::take(&mut body.read_ahead).into())))
        } else if let Some(held_back) = body.held_back.take() {
            held_back
        } else {
            ready!(Pin::new(&mut body.rest).poll_frame(cx))
        };
        match next.as_ref().map(|result| result.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(data))) => {
                body.progress.bytes.fetch_add(data.len() as u64, Relaxed);
                body.progress.complete.store(body.rest.is_end_stream(), Relaxed);
            }
            Some(Ok(None)) | None => body.progress.complete.store(true, Relaxed),
            Some(Err(_)) => body.progress.broken.store(true, Relaxed),
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        let ended = |body: &Streaming| !matches!(body.held_back, Some(Some(_))) && body.rest.is_end_stream();
        self.0.as_ref().is_none_or(|body| body.read_ahead.is_empty() && ended(body))
    }

    fn size_hint(&self) -> SizeHint {
        let Some(body) = &self.0 else { return SizeHint::with_exact(0) };
        let exact = body.rest.size_hint().exact().and_then(|rest| rest.checked_add(body.read_ahead.len() as u64));
        exact.map(SizeHint::with_exact).unwrap_or_default()
    }
}
