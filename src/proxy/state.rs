//! What the tasks that serve one request share: its deadlines, how far it has come, and its interim responses.
//!
//! A body is not polled while its client does not read, and that is just when a timeout has to fire. So deadlines are
//! watched by the task that drives the connection or the stream.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use http::{StatusCode, Version};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::{
    ProxyError, StallTimeouts, StallWatch,
    deadline::{Alarm, Deadlines, Timeout, Timeouts},
};
use crate::{
    budget::{Budget, Charge},
    message::{Headers, ResponseHead},
    upstream::{Replica, UploadProgress},
};

/// All of a request's interim responses together. An app could send any number, and h2 would queue them all for a
/// client that does not read. This is enough for some hundred.
const MAX_INTERIM_BYTES: usize = 256 * 1024;

pub struct RequestState {
    upload: Option<Arc<UploadProgress>>,
    minds_activity: bool,
    pub(super) stall_timeouts: &'static StallTimeouts,
    pub(super) budget: &'static Budget,
    inner: Mutex<Inner>,
}

struct Inner {
    deadlines: Deadlines,
    progress: Progress,
    timed_out: Option<Timeout>,
    /// While the request holds a slot there.
    replica: Option<Arc<Replica>>,
    /// The client may be silent for as long as it likes, as in a call that streams both ways.
    may_pause: bool,
    has_outlived_process: bool,
    interim: Option<Box<InterimResponses>>,
    /// Of the task that writes to the client.
    writer: Option<Waker>,
}

#[derive(Default)]
struct InterimResponses {
    unsent: VecDeque<(ResponseHead, Charge)>,
    bytes_so_far: usize,
    has_continued: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// With the stages. What they answer themselves has no deadline until its response begins.
    Arrived,
    /// With the proxy, which may be buffering its body.
    Receiving,
    Waiting,
    Sending,
    /// The final head is on its way, so the only honest way left to fail is to abort.
    Responding,
    /// With a response that ends only when its client leaves.
    Subscribed,
    Finished,
}

impl Inner {
    fn poll_cut(&mut self, cx: &mut Context<'_>, timeout: Timeout) -> Poll<()> {
        self.timed_out.get_or_insert(timeout);
        if self.progress >= Progress::Responding {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl RequestState {
    pub fn new(
        timeouts: Timeouts,
        stall_timeouts: &'static StallTimeouts,
        upload: Option<Arc<UploadProgress>>,
        budget: &'static Budget,
        now: Instant,
    ) -> Arc<Self> {
        let inner = Inner {
            deadlines: Deadlines::start(timeouts, now),
            progress: Progress::Arrived,
            timed_out: None,
            replica: None,
            may_pause: false,
            has_outlived_process: false,
            interim: None,
            writer: None,
        };
        let minds_activity = timeouts.response_start.is_some() || timeouts.idle.is_some();
        Arc::new(Self { upload, minds_activity, stall_timeouts, budget, inner: Mutex::new(inner) })
    }

    /// Whether there is a body that has not been read to its end.
    pub fn is_uploading(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| !upload.is_finished())
    }

    /// Whether there is a body whose end has not gone to the app.
    pub fn has_body_to_send(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| !upload.is_passed_on())
    }

    pub(super) fn allow_pauses(&self) {
        self.inner.lock().may_pause = true;
    }

    pub(super) fn uploaded_bytes(&self) -> u64 {
        self.upload.as_ref().map_or(0, |upload| upload.bytes())
    }

    pub(super) fn upload_fault(&self) -> Option<ProxyError> {
        self.upload.as_ref()?.fault().map(ProxyError::from)
    }

    /// Tells the client to send its body, on anteroom's own account.
    pub(super) fn queue_continue(&self) {
        self.queue_interim(ResponseHead::new(StatusCode::CONTINUE, "", Version::HTTP_11, Headers::default()));
    }

    /// A client gets one 100 at most.
    pub(super) fn queue_interim(&self, head: ResponseHead) {
        let mut inner = self.inner.lock();
        let bytes = size_of::<ResponseHead>() + head.headers.footprint();
        let interim = inner.interim.get_or_insert_default();
        interim.bytes_so_far = interim.bytes_so_far.saturating_add(bytes);
        if head.status == StatusCode::CONTINUE {
            if std::mem::replace(&mut interim.has_continued, true) {
                return;
            }
        } else if interim.bytes_so_far > MAX_INTERIM_BYTES {
            return debug!("dropping a {} response, since the app has sent too many", head.status.as_u16());
        }
        interim.unsent.push_back((head, self.budget.charge(bytes)));
        if let Some(writer) = inner.writer.take() {
            writer.wake();
        }
    }

    /// If there is none, the task is woken for the next.
    pub fn take_interim(&self, cx: &mut Context<'_>) -> Option<ResponseHead> {
        let mut inner = self.inner.lock();
        inner.writer.get_or_insert_with(|| cx.waker().clone());
        Some(inner.interim.as_mut()?.unsent.pop_front()?.0)
    }

    /// Whether the client has been told to send its body.
    pub fn has_continued(&self) -> bool {
        self.inner.lock().interim.as_ref().is_some_and(|interim| interim.has_continued)
    }

    pub fn progress(&self) -> Progress {
        self.inner.lock().progress
    }

    /// Progress never goes back.
    pub fn advance(&self, progress: Progress) {
        let mut inner = self.inner.lock();
        inner.progress = inner.progress.max(progress);
    }

    pub(super) fn send_to(&self, replica: &Arc<Replica>) {
        let mut inner = self.inner.lock();
        inner.replica = Some(Arc::clone(replica));
        inner.progress = inner.progress.max(Progress::Sending);
    }

    pub(super) fn replica(&self) -> Option<Arc<Replica>> {
        self.inner.lock().replica.clone()
    }

    pub(super) fn leave_replica(&self) {
        self.inner.lock().replica = None;
    }

    /// Notes that the process which had this request was stopped. Returns whether that is the first time.
    pub(super) fn outlive_process(&self) -> bool {
        !std::mem::replace(&mut self.inner.lock().has_outlived_process, true)
    }

    /// A response head, a piece of its body, or tunnel bytes in either direction.
    pub fn activity(&self) {
        if self.minds_activity {
            self.inner.lock().deadlines.activity(Instant::now);
        }
    }

    /// Ready when a deadline has passed after the response began. An earlier one is noted, and the task is woken for the
    /// proxy to answer 504, which then still has to go out.
    pub fn poll_overdue(&self, cx: &mut Context<'_>, alarm: &mut Alarm) -> Poll<()> {
        let mut inner = self.inner.lock();
        let is_timed = inner.progress >= Progress::Receiving && inner.timed_out.is_none();
        let Some((deadline, timeout)) = inner.deadlines.next().filter(|_| is_timed) else { return Poll::Pending };
        ready!(alarm.poll_until(cx, deadline));
        inner.poll_cut(cx, timeout)
    }

    /// Like `poll_overdue`, for a client that has stalled, who gets a 408 where that is still possible.
    ///
    /// `is_blocked` says that bytes wait for the client, and `moved` counts those that it has sent or taken, as far as
    /// the caller can see them.
    pub fn poll_stalled(
        &self,
        cx: &mut Context<'_>,
        watch: &mut StallWatch,
        is_blocked: bool,
        moved: impl Fn() -> u64,
    ) -> Poll<()> {
        // Another task may be reading the body, so it is sampled for as long as it lasts.
        let may_owe = self.is_uploading() && !self.inner.lock().may_pause;
        let owes = || may_owe && self.upload.as_ref().is_some_and(|upload| upload.is_awaited());
        let timeout = || self.stall_timeouts.now(self.inner.lock().replica.as_ref().is_some_and(|it| it.is_retiring()));
        let moved = || (is_blocked || owes()).then(|| self.uploaded_bytes() + moved());
        ready!(watch.poll(cx, is_blocked || may_owe, timeout, moved));
        self.inner.lock().poll_cut(cx, Timeout::Stall)
    }

    fn next_deadline(&self) -> Option<(Instant, Timeout)> {
        self.inner.lock().deadlines.next()
    }

    fn time_out(&self, timeout: Timeout) {
        self.inner.lock().timed_out = Some(timeout);
    }

    pub fn timed_out(&self) -> Option<Timeout> {
        self.inner.lock().timed_out
    }

    /// Resolves when a deadline has passed, and notes that. Deadlines only ever move later.
    pub async fn expired(&self) -> Timeout {
        while let Some((deadline, timeout)) = self.next_deadline() {
            // A task that is never idle uses up its turn before it gets here.
            tokio::task::coop::unconstrained(sleep_until(deadline)).await;
            if self.next_deadline() == Some((deadline, timeout)) {
                self.time_out(timeout);
                return timeout;
            }
        }
        std::future::pending().await
    }

    pub async fn within_deadlines<T>(&self, work: impl Future<Output = T>) -> Result<T, Timeout> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            timeout = self.expired() => Err(timeout),
        }
    }
}
