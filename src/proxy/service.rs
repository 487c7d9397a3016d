//! The innermost service: wait for a slot, send, and hand the response back.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, Version, header::CONTENT_TYPE};
use hyper::body::Body;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{
    Exchange, Names, Pages, ProxyError, ProxyRequest, ProxyResponse, ResponseFuture,
    body::Content,
    deadline::Clocks,
    download::Download,
    headers,
    lane::Lane,
    page::Visitor,
    retry::{Delivered, deliver},
    tunnel::Tunnel,
    wait::{WaitingRoom, wait},
};
use crate::upstream::{Arrival, Class, RequestBody, Router, Slot};

/// An app that takes connections and drops them unread would otherwise keep a request circling for ever.
const MAX_RETURNS: u32 = 32;
/// How long the app has to answer `Expect: 100-continue` before the body is fetched anyway.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OnDisconnect {
    /// Cancel the request and free its slot
    #[default]
    Cancel,
    /// Keep the slot until the app is done
    Finish,
}

pub struct Settings {
    pub on_disconnect: OnDisconnect,
    pub pages: Option<&'static Pages>,
}

pub struct Proxy {
    router: &'static Router,
    settings: Settings,
    room: WaitingRoom,
}

impl tower::Service<ProxyRequest> for &'static Proxy {
    type Response = ProxyResponse;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: ProxyRequest) -> ResponseFuture {
        Box::pin(self.serve(call))
    }
}

impl Proxy {
    pub fn new(router: &'static Router, settings: Settings) -> &'static Self {
        crate::forever(Self { router, settings, room: WaitingRoom::default() })
    }

    // An `async fn` would keep two copies of its argument, and the size of this future is paid for in each request.
    fn serve(&'static self, mut call: ProxyRequest) -> impl Future<Output = Result<ProxyResponse, Infallible>> {
        call.exchange.counted = true;
        let visitor = self.settings.pages.map(|pages| pages.visitor(&call));
        let ProxyRequest { mut request, mut exchange, names } = call;
        async move {
            let lane = Arc::clone(&exchange.lane);
            let result = {
                let mut forwarding = pin!(self.forward(&mut request, names, &mut exchange, visitor));
                // The lane's driver polls us again when a timeout fires.
                poll_fn(|cx| match lane.expired() {
                    Some(timeout) => Poll::Ready(Err(ProxyError::Timeout(timeout))),
                    None => forwarding.as_mut().poll(cx),
                })
                .await
            };
            Ok(match (result, visitor) {
                (Ok(response), _) => exchange.reply(response),
                (Err(failure), Some(visitor)) => exchange.fail(&failure, visitor.explain(&failure)),
                (Err(failure), None) => exchange.refuse(failure),
            })
        }
    }

    async fn forward(
        &'static self,
        request: &mut Request<RequestBody>,
        names: Names,
        exchange: &mut Exchange,
        visitor: Option<Visitor>,
    ) -> Result<Response<Content>, ProxyError> {
        if exchange.peer().is_surplus {
            return Err(ProxyError::Overloaded("connections"));
        }
        let offered = headers::prepare_request(request, names, &exchange.peer().ip_text)?;
        watch_for_informational(request, &exchange.lane);
        let patience = visitor.and_then(Visitor::patience);

        let mut arrival = self.router.arrive(exchange.record.started);
        for _ in 0..MAX_RETURNS {
            let (slot, now) = match arrival {
                Arrival::Admitted(slot) => (slot, exchange.record.started),
                Arrival::Refused(refusal) => return Err(ProxyError::Refused(refusal)),
                Arrival::Waiting(waiter) => {
                    (exchange.record.admitted, exchange.waits_at) = (None, Some(self.router));
                    let waiting = wait(waiter, &self.room, request, &exchange.lane.peer, self.router, patience);
                    (Box::pin(waiting).await?, Instant::now())
                }
            };
            exchange.record.admitted = Some(now);
            exchange.record.ready = slot.ready_since().max(exchange.record.started);
            exchange.record.app = exchange.detailed.then(|| slot.replica().dialer.address());

            let finish =
                (self.settings.on_disconnect == OnDisconnect::Finish).then(|| exchange.lane.clocks()).flatten();
            let (slot, delivery) = match finish {
                None => {
                    let delivery = deliver(slot.replica(), request, now, patience).await?;
                    (slot, delivery)
                }
                Some(clocks) => {
                    match Box::pin(deliver_detached(slot, request, now, offered.clone(), clocks, &exchange.lane))
                        .await?
                    {
                        Detached::Answered(response) => return Ok(note_response(exchange, response)),
                        Detached::Returned(slot) => (slot, None),
                    }
                }
            };
            match delivery {
                Some(delivered) => {
                    return Ok(note_response(exchange, respond(delivered, slot, offered.as_ref(), None)?));
                }
                None => arrival = Arrival::Waiting(slot.wait_again()),
            }
        }
        Err(ProxyError::AppClosed)
    }
}

fn note_response(exchange: &mut Exchange, response: Response<Content>) -> Response<Content> {
    exchange.record.responded = exchange.detailed.then(Instant::now);
    response
}

enum Detached {
    Answered(Response<Content>),
    Returned(Slot),
}

/// Delivers from a task of its own, which outlives a client that leaves, but not the request's timeouts.
async fn deliver_detached(
    slot: Slot,
    request: &mut Request<RequestBody>,
    now: Instant,
    offered: Option<HeaderValue>,
    mut clocks: Clocks,
    lane: &Arc<Lane>,
) -> Result<Detached, ProxyError> {
    let (mut moved, lane, number) = (std::mem::take(request), Arc::downgrade(lane), lane.finished());
    let task = tokio::spawn(async move {
        let expiry = async {
            while let Some((deadline, timeout)) = clocks.next() {
                if deadline <= Instant::now() {
                    return timeout;
                }
                sleep_until(deadline).await;
                // A 1xx response moves the lane's clocks, which are this request's for as long as its client stays.
                clocks = lane
                    .upgrade()
                    .filter(|lane| lane.finished() == number)
                    .and_then(|lane| lane.clocks())
                    .unwrap_or(clocks);
            }
            std::future::pending().await
        };
        let delivery = tokio::select! {
            delivery = deliver(slot.replica(), &mut moved, now, None) => delivery,
            timeout = expiry => Err(ProxyError::Timeout(timeout)),
        };
        let detached = match delivery? {
            Some(delivered) => Detached::Answered(respond(delivered, slot, offered.as_ref(), Some(clocks))?),
            None => Detached::Returned(slot),
        };
        Ok((detached, moved))
    });
    let detached;
    (detached, *request) = task.await.unwrap_or(Err(ProxyError::AppClosed))?;
    Ok(detached)
}

fn respond(
    delivered: Delivered,
    mut slot: Slot,
    offered: Option<&HeaderValue>,
    finish: Option<Clocks>,
) -> Result<Response<Content>, ProxyError> {
    let Delivered { mut response, lease } = delivered;
    if response.version() != Version::HTTP_2 {
        *response.version_mut() = Version::HTTP_11;
    }
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        headers::prepare_switch(response.headers_mut(), offered)?;
        slot.reclassify(Class::Endless);
        let tunnel = Box::new(Tunnel { app: hyper::upgrade::on(&mut response), lease, slot });
        return Ok(response.map(|_| Content::Tunnel(tunnel)));
    }
    headers::prepare_response(response.headers_mut())?;
    let mut finish = finish;
    if response.body().size_hint().exact().is_none() {
        let media_type = response.headers().get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        let is_events = media_type.starts_with(b"text/event-stream");
        slot.reclassify(if is_events { Class::Endless } else { Class::Streaming });
        // Such a stream is done only when its client is, so it would keep its slot for ever.
        finish = finish.filter(|_| !is_events && !media_type.starts_with(b"application/grpc"));
    }
    Ok(response.map(|body| Content::App(Download::new(body, lease, slot, finish))))
}

/// hyper cannot pass 1xx responses on, but they count as the response's start, and the app's 100 releases the body.
fn watch_for_informational(request: &mut Request<RequestBody>, lane: &Arc<Lane>) {
    let expects = !request.body().is_end_stream() && headers::expects_continue(request.headers());
    if request.version() == Version::HTTP_2 || !(expects || lane.minds_activity()) {
        return;
    }
    let continued = Arc::new(Notify::new());
    if expects {
        let continued = Arc::clone(&continued);
        // hyper sends the client its 100 when the body is first polled.
        request.body_mut().hold_until(async move {
            let _ = tokio::time::timeout(CONTINUE_TIMEOUT, continued.notified()).await;
        });
    }
    let lane = Arc::downgrade(lane);
    hyper::ext::on_informational(request, move |response| {
        if let Some(lane) = lane.upgrade() {
            lane.activity();
        }
        if response.status() == StatusCode::CONTINUE {
            continued.notify_one();
        }
    });
}
