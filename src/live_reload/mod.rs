//! `--live-reload`: open pages reload when the revision that served them has lost the traffic, or a save has failed.
//!
//! Each page gets a script, which opens a websocket to anteroom and is told once. An event stream would not do, since a
//! browser has only six HTTP/1 connections to a host for all of its tabs. Neither the script nor the socket reaches the
//! app or its queue.

mod inject;
mod version;
mod websocket;

use http::{HeaderValue, header::CACHE_CONTROL};

use self::{inject::SCRIPT_PATH, version::PageVersion};
use crate::{
    health::Status,
    proxy::{ProxyRequest, Stage, Step, document},
    revision::{Snapshot, StatusStore},
};

/// The script knows it too.
const SOCKET_PATH: &str = "/.anteroom/reload";

pub struct LiveReload {
    store: &'static StatusStore,
    instance: u32,
    /// Under `--watch` a browser is shown a failed save, though the revision before it still serves.
    shows_failed_saves: bool,
}

impl LiveReload {
    pub fn new(store: &'static StatusStore, shows_failed_saves: bool) -> &'static Self {
        crate::forever(Self { store, instance: fastrand::u32(..), shows_failed_saves })
    }

    /// Whether a reload would bring something else: another revision's page, or the error page about a newer one.
    fn is_outdated(&self, page: PageVersion, snapshot: &Snapshot) -> bool {
        let has_lost_traffic = !snapshot.table.is_empty() && !snapshot.table.contains(page.revision);
        let attempt = snapshot.attempt.as_ref().filter(|_| self.shows_failed_saves);
        let shown = attempt.map_or(&snapshot.current, |attempt| &attempt.view);
        let has_failed = !snapshot.table.contains(shown.id) && shown.conditions.ready.verdict.status == Status::False;
        page.instance != self.instance || has_lost_traffic || has_failed
    }

    async fn until_outdated(&self, page: PageVersion) {
        self.store.until(|snapshot| self.is_outdated(page, snapshot).then_some(())).await;
    }
}

impl Stage for LiveReload {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let head = &mut call.request.head;
        // A private port always leads to the same revision.
        if call.exchange.peer().is_private {
            Step::Next(call)
        } else if head.path() == SCRIPT_PATH.as_bytes() {
            let mut script = document("text/javascript; charset=utf-8", include_str!("reload.js"));
            script.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
            Step::answer(call.answer(script))
        } else if head.path() == SOCKET_PATH.as_bytes() {
            let page = head.query().and_then(|query| str::from_utf8(query).ok()?.parse().ok());
            Step::answer(websocket::accept(call, page.map(|page| self.until_outdated(page))))
        } else if let Some(navigation) = inject::prepare_request(head) {
            let edit = move |response| inject::add_script(response, navigation, self.instance);
            Step::NextAndEdit(call, Box::new(edit))
        } else {
            Step::Next(call)
        }
    }
}
