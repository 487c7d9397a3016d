//! Deploying when files change.

mod authorship;
mod files;
mod poller;
mod saves;
mod scanner;
mod settings;

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tracing::{info, warn};

pub use self::settings::{Detection, WatchSettings};
use self::{
    authorship::{Authorship, Moment},
    poller::Poller,
    saves::Saves,
    scanner::Scanner,
};
use crate::{
    health::Status,
    proxy::AwaitEdit,
    revision::{Control, Refused, Release, RevisionView, Snapshot, StatusStore},
    unblock,
};

/// Editors and checkouts touch many files in a burst.
const QUIET: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(1);
/// A file's time is that of the kernel's last tick, so it can be this much too early.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(10);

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
        let saves =
            crate::forever(Saves { tally: watch::Sender::default(), store, hold_timeout, has_live_reload, poller });
        let scanner = Scanner::new(settings, state_folder, saves)?;
        if let Some(poller) = &saves.poller {
            let (roots, files) = scanner.last_scan();
            tokio::spawn(poller.run(roots, files, || saves.touch()));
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
        loop {
            let due = authorship.next_due();
            tokio::select! {
                _ = tally.wait_for(|tally| tally.touched > tally.judged) => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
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
            let mut edits = authorship.edits(found.into_iter().map(|it| (moment(&snapshot, it.at), it)), now);
            edits.extend(named.into_iter().map(|change| change.path));
            edits.extend(authorship.due(now));
            edits.extend(authorship.maybe_edited().filter(|_| seen.is_wanted && edits.is_empty()));
            if let Some(first) = edits.first() {
                let others = if edits.len() > 1 { format!(" and {} more", edits.len() - 1) } else { String::new() };
                info!("{}{others} changed; deploying", scanner.short(first).display());
                let deployed = control.deploy(Release::default()).await;
                authorship.deployed(deployed.as_ref().ok().map(|deployment| deployment.id), now);
                match deployed {
                    Ok(_) | Err(Refused::ShuttingDown) => {}
                    Err(refused) => warn!("cannot deploy: {refused}"),
                }
            }
            saves.tally.send_modify(|tally| {
                tally.judged = seen.touched;
                tally.is_holding = authorship.maybe_edited().is_some();
                tally.is_wanted &= tally.touched > tally.judged;
            });
        }
    }
}

/// Once somebody has used the new revision, a change may well be their answer to it.
fn moment(snapshot: &Snapshot, at: SystemTime) -> Moment {
    let Some(newest @ &RevisionView { id: revision, .. }) = snapshot.revisions.last() else { return Moment::Other };
    let serving = snapshot.serving.as_ref().filter(|replica| replica.revision == revision);
    let ready = &newest.conditions.ready;
    match (ready.verdict.status, at.duration_since(ready.last_transition)) {
        _ if serving.and_then(|replica| replica.first_use()).is_some_and(|used| used <= at + FILE_CLOCK_LAG) => {
            Moment::Other
        }
        (Status::Unknown, _) | (_, Err(_)) => Moment::Start { revision, since_ready: Duration::ZERO },
        (Status::True, Ok(since_ready)) => Moment::Start { revision, since_ready },
        (Status::False, Ok(_)) => Moment::Other,
    }
}
