//! `/logs`: what a revision has printed lately, or before its last crash.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use tokio::sync::{Semaphore, mpsc};

use crate::{
    proxy::{ProxyRequest, ProxyResponse, plain_text},
    revision::{RevisionView, Snapshot, StatusStore},
    upstream::RevisionId,
};

pub const LOGS_PATH: &str = "/logs";
/// Half of the control socket's connections, so that a rollback always gets one.
const MAX_FOLLOWERS: usize = 16;

static FOLLOWERS: Semaphore = Semaphore::const_new(MAX_FOLLOWERS);

#[derive(Clone, Copy, Default)]
pub struct LogsQuery {
    /// `None` is the one with most of the traffic, or for a crash any.
    pub revision: Option<RevisionId>,
    pub part: Part,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Part {
    #[default]
    Recent,
    Follow,
    Crash,
}

impl LogsQuery {
    pub fn path(self) -> String {
        let part = match self.part {
            Part::Recent => None,
            Part::Follow => Some("follow".into()),
            Part::Crash => Some("crash".into()),
        };
        let words: Vec<String> = self.revision.map(|id| format!("revision={id}")).into_iter().chain(part).collect();
        format!("{LOGS_PATH}?{}", words.join("&"))
    }

    fn parse(query: &str) -> Option<Self> {
        let mut parsed = Self::default();
        for word in query.split('&').filter(|word| !word.is_empty()) {
            match word {
                "follow" => parsed.part = Part::Follow,
                "crash" => parsed.part = Part::Crash,
                _ => parsed.revision = Some(word.strip_prefix("revision=")?.parse().ok()?),
            }
        }
        Some(parsed)
    }
}

pub(super) fn serve(call: ProxyRequest, store: &'static StatusStore) -> ProxyResponse {
    let query = LogsQuery::parse(&String::from_utf8_lossy(call.request.head.query().unwrap_or_default()));
    let Some(LogsQuery { revision, part }) = query else {
        return call.answer(plain_text(StatusCode::BAD_REQUEST, "expected revision=NUMBER, follow or crash\n"));
    };
    let snapshot = store.snapshot();
    let id = revision.unwrap_or(snapshot.current.id);
    let Some(log) = snapshot.revision(id).and_then(|view| view.log.as_ref()) else {
        return call.answer(plain_text(StatusCode::NOT_FOUND, format!("there is no revision {id}\n")));
    };
    match part {
        Part::Recent => call.answer(plain_text(StatusCode::OK, log.read().0)),
        Part::Crash => call.answer(last_crash(&snapshot, revision)),
        Part::Follow => {
            let Ok(place) = FOLLOWERS.try_acquire() else {
                return call.answer(plain_text(
                    StatusCode::TOO_MANY_REQUESTS,
                    format!("{MAX_FOLLOWERS} others follow the output already\n"),
                ));
            };
            let (pieces, body) = mpsc::channel(16);
            tokio::spawn(async move {
                follow(store, revision, pieces).await;
                drop(place);
            });
            let mut response = Response::new(body);
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
            call.exchange.stream(response)
        }
    }
}

fn last_crash(snapshot: &Snapshot, revision: Option<RevisionId>) -> Response<Bytes> {
    let named = snapshot.revisions.iter().filter(|view| revision.is_none_or(|id| id == view.id));
    let crashes = named.filter_map(|view| Some((view.id, view.last_crash.as_ref()?)));
    let Some((id, exit)) = crashes.max_by_key(|(_, exit)| exit.finished_at) else {
        let who = revision.map_or("the app".into(), |id| format!("revision {id}"));
        return plain_text(StatusCode::NOT_FOUND, format!("{who} has not crashed since anteroom started\n"));
    };
    let time = humantime::format_rfc3339_seconds(exit.finished_at);
    plain_text(
        StatusCode::OK,
        format!("Revision {id} at {time}: {}: {}\n{}\n", exit.reason(), exit.summary(), exit.output),
    )
}

/// A revision that was named is followed to its end. Otherwise it goes on with whichever has most of the traffic.
async fn follow(store: &'static StatusStore, named: Option<RevisionId>, pieces: mpsc::Sender<Bytes>) -> Option<()> {
    let send = async |piece: Bytes| if piece.is_empty() { Some(()) } else { pieces.send(piece).await.ok() };
    let mut id = named.unwrap_or(store.snapshot().current.id);
    loop {
        let (recent, mut follower) = store.snapshot().revision(id)?.log.as_ref()?.read();
        send(recent).await?;
        let next = move |snapshot: &Snapshot| match named {
            Some(_) => snapshot.revision(id).is_none_or(RevisionView::is_gone).then_some(None),
            None => (snapshot.current.id != id).then_some(Some(snapshot.current.id)),
        };
        let mut moving_on = std::pin::pin!(store.until(next));
        id = loop {
            tokio::select! {
                biased;
                () = pieces.closed() => return None,
                piece = follower.next() => send(piece).await?,
                next = &mut moving_on => break next?,
            }
        };
        send(format!("[revision {id}]\n").into()).await?;
    }
}
