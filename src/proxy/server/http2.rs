//! An HTTP/2 connection. Each stream is a lane with a task of its own.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use hyper::{rt::Executor, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Server, phase::Phase, wire::Wire};
use crate::{
    proxy::{
        ProxyRequest,
        deadline::Alarm,
        lane::{Lane, Peer, Watch},
    },
    upstream::{CONNECTION_WINDOW, MAX_HEAD_BYTES, MAX_STREAMS, STREAM_WINDOW},
};

/// A graceful close waits for the client's acknowledgement, which a dead client never sends.
const FAREWELL: Duration = Duration::from_secs(5);

pub async fn serve(server: &'static Server, peer: Arc<Peer>, wire: Wire) {
    let streams = Streams::default();
    let has_served = AtomicBool::new(false);
    let service = service_fn(|request| {
        has_served.store(true, Relaxed);
        let lane = Lane::new(Arc::clone(&peer), server.settings.timeouts);
        let call = ProxyRequest::begin(request, &lane);
        *streams.next.lock() = Some(lane);
        (server.handler)(call)
    });
    let mut hyper = Builder::new(streams.clone())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        // A client may honestly cancel all that it has open.
        .max_pending_accept_reset_streams(4 * MAX_STREAMS as usize)
        .serve_connection(TokioIo::new(wire), service);

    let (mut watch, mut alarm) = (server.phases.watch(), Alarm::default());
    let (mut said_goodbye, mut farewell_ends) = (false, None);
    poll_fn(|cx| {
        loop {
            if Pin::new(&mut hyper).poll(cx).is_ready() {
                return Poll::Ready(());
            }
            let phase = watch.poll(cx);
            // A client that is sent away before its first request would only connect again, and again.
            let unwanted = (phase == Phase::Draining || peer.is_surplus) && has_served.load(Relaxed);
            if (unwanted || phase == Phase::Closing) && !std::mem::replace(&mut said_goodbye, true) {
                Pin::new(&mut hyper).graceful_shutdown();
                continue;
            }
            if phase != Phase::Closing {
                return Poll::Pending;
            }
            let deadline = *farewell_ends.get_or_insert_with(|| Instant::now() + FAREWELL);
            std::task::ready!(alarm.poll_until(cx, deadline));
            if streams.tasks.is_empty() {
                return Poll::Ready(());
            }
            farewell_ends = None;
        }
    })
    .await;
}

#[derive(Clone, Default)]
struct Streams {
    /// hyper calls the service and then at once the executor, and this carries the lane from one to the other.
    next: Arc<Mutex<Option<Arc<Lane>>>>,
    tasks: tokio_util::task::TaskTracker,
}

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let lane = self.next.lock().take();
        // Boxed once, since spawning moves a task's future several times.
        let (mut stream, mut alarm) = (Box::pin(stream), Alarm::default());
        self.tasks.spawn(poll_fn(move |cx| {
            while stream.as_mut().poll(cx).is_pending() {
                match lane.as_ref().map(|lane| lane.watch(cx, &mut alarm)) {
                    Some(Watch::Expired) => {}
                    // Dropping the stream resets it.
                    Some(Watch::Abort) => break,
                    _ => return Poll::Pending,
                }
            }
            Poll::Ready(())
        }));
    }
}
