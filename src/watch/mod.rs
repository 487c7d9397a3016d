//! Deploying when files change.

mod authorship;
mod files;
mod poller;
mod saves;
mod scanner;
mod settings;

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

pub use self::settings::{Detection, WatchSettings};
use self::{
    authorship::{Authorship, Moment, is_code},
    poller::Poller,
    saves::Saves,
    scanner::Scanner,
};
use crate::{
    health::{Message, Reason, Status, Verdict},
    proxy::AwaitEdit,
    revision::{Control, Refused, Release, RevisionView, Save, Snapshot, StatusStore},
    unblock,
    upstream::RevisionId,
};

/// Editors and checkouts touch many files in a burst.
const QUIET: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(1);
/// A file's time is that of the kernel's last tick, so it can be this much too early.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(10);
/// A request this soon after readiness is that of a live reload, and its page is given as long again to load.
const RELOAD_TIME: Duration = Duration::from_secs(1);

pub struct Watch {
    scanner: Scanner,
    saves: &'static Saves,
}

impl Watch {
    /// It blocks on the disk.
    pub fn new(
        settings: WatchSettings,
        state_folder: Option<&Path>,
        store: &'static StatusStore,
    ) -> anyhow::Result<Self> {
        let poller = (settings.detection == Detection::Polling).then(Poller::default);
        let WatchSettings { hold_timeout, has_live_reload, .. } = settings;
        let (tally, roots) = Default::default();
        let saves = crate::forever(Saves { tally, roots, store, hold_timeout, has_live_reload, poller });
        let scanner = Scanner::new(settings, state_folder, saves)?;
        if let Some(poller) = &saves.poller {
            tokio::spawn(poller.run(&saves.roots, scanner.last_scan(), || saves.touch()));
        }
        Ok(Self { scanner, saves })
    }

    pub fn edits(&self) -> &'static dyn AwaitEdit {
        self.saves
    }

    pub async fn run(self, control: Control) {
        let Self { mut scanner, saves } = self;
        let mut authorship = Authorship::default();
        let mut tally = saves.tally.subscribe();
        let launcher = control.launcher;
        let mut env_files = Vec::new();
        let mut may_retry = false;
        loop {
            let due = authorship.next_due();
            let other_env_files = |snapshot: &Snapshot| Some(env_files_of(snapshot)).filter(|now| *now != env_files);
            let failure = |snapshot: &Snapshot| snapshot.failed_save().map(drop);
            tokio::select! {
                () = async { drop(tally.wait_for(|tally| tally.touched > tally.judged).await) } => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                named = saves.store.until(other_env_files) => {
                    env_files = named.clone();
                    scanner = watch_env_files(scanner, named, &saves.store.snapshot()).await;
                    continue;
                }
                () = saves.store.until(failure), if may_retry => {
                    may_retry = false;
                    if control.would_make_room().await {
                        info!("the new revision found its port taken; deploying again");
                        deploy(&control).await;
                    }
                    continue;
                }
            }
            let give_up = Instant::now() + MAX_DELAY;
            while Instant::now() < give_up && timeout(QUIET, tally.changed()).await.is_ok() {}
            let seen = *tally.borrow();

            let changes;
            (changes, scanner) = unblock(move || (scanner.changes(launcher), scanner)).await;
            let changes = changes.inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
            // A file that the developer named is theirs, whatever it looks like.
            let (named, found): (Vec<_>, Vec<_>) =
                changes.into_iter().partition(|change| scanner.is_named(&change.path));
            let snapshot = saves.store.snapshot();
            let now = Instant::now();
            let found = found.into_iter().map(|change| {
                let reload_may_write = saves.has_live_reload && !is_code(&change.path);
                (moment(&snapshot, change.at, reload_may_write), change)
            });
            let mut edits = authorship.edits(found, now);
            edits.extend(named.into_iter().map(|change| change.path));
            edits.extend(authorship.due(now));
            // Under live reload it may be anteroom that has sent the browser, and the page will follow anyway.
            let is_wanted = seen.is_wanted && !saves.has_live_reload;
            edits.extend(authorship.maybe_edited().filter(|_| is_wanted && edits.is_empty()));
            if let Some(first) = edits.first() {
                let others = if edits.len() > 1 { format!(" and {} more", edits.len() - 1) } else { String::new() };
                info!("{}{others} changed; deploying", scanner.short(first).display());
                let revision = deploy(&control).await;
                authorship.deployed(revision, now);
                may_retry = revision.is_some();
            }
            saves.tally.send_modify(|tally| {
                tally.judged = seen.touched;
                tally.is_holding = authorship.maybe_edited().is_some();
                tally.is_wanted &= tally.touched > tally.judged;
            });
        }
    }
}

/// `None` if it is refused.
async fn deploy(control: &Control) -> Option<RevisionId> {
    match control.deploy(Release::default()).await {
        Ok(deployment) => {
            control.store.note_save(Save::Deployed(deployment.id));
            return Some(deployment.id);
        }
        Err(Refused::ShuttingDown) => {}
        Err(refused) => {
            warn!("cannot deploy: {refused}");
            let message = Message::private("the save cannot be deployed".into(), format!("cannot deploy: {refused}"));
            let verdict = Verdict::fails(Reason::RevisionFailed, message);
            control.store.note_save(Save::Refused { verdict, beside: control.store.snapshot().current.id });
        }
    }
    None
}

async fn watch_env_files(mut scanner: Scanner, named: Vec<PathBuf>, snapshot: &Snapshot) -> Scanner {
    // A revision that a rollback has brought back is meant to keep its old values.
    let is_newest = snapshot.revisions.last().is_some_and(|newest| newest.id == snapshot.current.id);
    let spec = snapshot.current.spec.clone().filter(|_| is_newest);
    unblock(move || {
        scanner.set_env_files(&named);
        if let Some(spec) = spec {
            scanner.catch_up(&spec.environment);
        }
        scanner
    })
    .await
}

/// A deploy by hand may have named further ones.
fn env_files_of(snapshot: &Snapshot) -> Vec<PathBuf> {
    let files = snapshot.current.spec.iter().flat_map(|spec| &spec.environment.files);
    files.filter(|file| !file.is_stream).map(|file| file.path.clone().into()).collect()
}

/// Once somebody has used the new revision, a change may well be their answer to it. A live reload is nobody's use, and
/// an app that writes a file for each page would otherwise deploy in a loop.
fn moment(snapshot: &Snapshot, at: SystemTime, reload_may_write: bool) -> Moment {
    let Some(newest @ &RevisionView { id: revision, .. }) = snapshot.revisions.last() else { return Moment::Other };
    let serving = snapshot.serving.as_ref().filter(|replica| replica.revision == revision);
    let ready = &newest.conditions.ready;
    let used = serving.and_then(|replica| replica.first_use()).filter(|&used| used <= at + FILE_CLOCK_LAG);
    match (used, ready.verdict.status, at.duration_since(ready.last_transition)) {
        (Some(used), ..) if reload_may_write && used <= ready.last_transition + RELOAD_TIME => {
            Moment::Start { revision, since_ready: at.duration_since(used + RELOAD_TIME).unwrap_or_default() }
        }
        (Some(_), ..) => Moment::Other,
        (None, Status::Unknown, _) | (None, _, Err(_)) => Moment::Start { revision, since_ready: Duration::ZERO },
        (None, Status::True, Ok(since_ready)) => Moment::Start { revision, since_ready },
        (None, Status::False, Ok(_)) => Moment::Other,
    }
}
