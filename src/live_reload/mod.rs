//! `--live-reload`: open pages reload when the revision that served them has lost the traffic, or a save has failed.
//!
//! Each page gets a script, which opens a websocket to anteroom and is told once. An event stream would not do, since a
//! browser has only six HTTP/1 connections to a host for all of its tabs. Neither the script nor the socket reaches the
//! app or its queue.

mod inject;
mod policy;
mod version;
mod websocket;

use http::{HeaderValue, header::CACHE_CONTROL};

use self::{inject::SCRIPT_PATH, version::PageVersion};
use crate::{
    health::{Conditions, Reason, Status},
    proxy::{ProxyRequest, Stage, Step, document},
    revision::{Snapshot, StatusStore},
};

/// The script knows it too.
const SOCKET_PATH: &str = "/.anteroom/reload";

pub struct LiveReload {
    store: &'static StatusStore,
    instance: u32,
}

impl LiveReload {
    pub fn new(store: &'static StatusStore) -> &'static Self {
        crate::forever(Self { store, instance: fastrand::u32(..) })
    }

    /// Whether a reload would bring something else: another revision's page, or the error page about a newer one.
    fn is_outdated(&self, page: PageVersion, snapshot: &Snapshot) -> bool {
        let has_lost_traffic = !snapshot.table.is_empty() && !snapshot.table.contains(page.revision);
        // An app that cannot run twice has no older revision beside the one that has failed.
        let Conditions { container_healthy, ready } = &snapshot.current.conditions;
        let has_failed_alone = snapshot.table.is_empty() && container_healthy.verdict.status == Status::False;
        let is_outdated = has_lost_traffic || has_failed_alone || snapshot.failed_save().is_some();
        page.instance != self.instance || (is_outdated && ready.verdict.reason != Some(Reason::Draining))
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
