//! Making a change: it is tried on a copy of the rollout, that copy is stored, and only then is it applied.
//!
//! So a change that cannot be stored has had no effect, and the traffic never waits for the disk.

use std::{io, sync::Arc};

use anyhow::anyhow;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::{Reconciler, model::summaries, proposal::Proposal};
use crate::{
    health::{Reason, Verdict},
    process::Spec,
    revision::{
        Refused, Start, Strategy,
        control::{Command, NewRevision, Obstacle, Preflight},
        lifecycle::{Migration, Revision},
        private_port::PrivatePort,
        rollout::{Change, Goal, Rollout},
        state::Standing,
    },
    upstream::RevisionId,
};

impl Reconciler {
    /// The first revision, or that of a `run` line which has changed since the state was stored.
    pub(super) fn deploy_run_line(&mut self, spec: Arc<Spec>) {
        let goal = if self.rollout.intended_table().is_empty() { Goal::Deploy(Vec::new()) } else { Goal::RunLine };
        let new = Some(Revision::new(self.rollout.next_id(), spec, Arc::clone(&self.run_line), self.settings));
        let change = Change::Deploy { goal, migrates: false };
        self.conclude(Some(Proposal { change, strategy: Strategy::Overlap, new, reply: None }), Ok(()));
    }

    pub(super) fn obey(&mut self, Command { change, new, preflight, reply }: Command) {
        if !matches!(change, Change::Retire(_) | Change::Cancel(_)) {
            self.obstacle = preflight.obstacle;
        }
        match new.map(|new| self.create(new, &change)).transpose() {
            Ok(new) => self.propose(Proposal { change, strategy: self.strategy(), new, reply: Some(reply) }, preflight),
            Err(refused) => self.replies.push((reply, Err(refused))),
        }
    }

    /// For a change that the rollout says is due.
    pub(super) fn advance(&mut self, change: Change) {
        self.propose(Proposal { change, strategy: self.strategy(), new: None, reply: None }, Preflight::default());
    }

    fn create(
        &self,
        NewRevision { spec, before, follows_link }: NewRevision,
        change: &Change,
    ) -> Result<Revision, Refused> {
        let base = self.rollout.base().and_then(|id| self.revisions.get(&id));
        if let Some(base) = base.filter(|base| follows_link && base.spec.folder != spec.folder)
            && let Some((id, Standing::RolledBack)) = self.state(&self.rollout, None).standing(&spec.folder)
        {
            let [link, bad, good] = [&spec.named_folder, &spec.folder, &base.spec.folder].map(|path| path.display());
            return Err(Refused::Invalid(anyhow!(
                "{link} still names {bad}, which was rolled back or retired as revision {id}. Point it elsewhere, or \
                 say which folder you mean: --dir {good} is the one that serves"
            )));
        }
        let run_line = Arc::clone(base.map_or(&self.run_line, |base| &base.run_line));
        let mut revision = Revision::new(self.rollout.next_id(), spec, run_line, self.settings);
        revision.migration = before.map(Migration::Waiting).unwrap_or_default();
        if let Change::Deploy { goal: Goal::Standby, .. } = change {
            let port = PrivatePort::open(None, &self.private_listeners)
                .map_err(|error| anyhow!("cannot open a port: {error}"))?;
            revision.view.private_port = Some(port.number);
            revision.private_port = Some(port);
        }
        Ok(revision)
    }

    fn propose(&mut self, proposal: Proposal, preflight: Preflight) {
        let mut changed = self.rollout.clone();
        let tried = changed.apply(&proposal.change, proposal.strategy, Instant::now(), &summaries(&self.revisions));
        match (tried, preflight.missing_program) {
            (Err(rejected), _) => self.refuse(proposal, rejected.into()),
            (Ok(()), Some(program)) if self.rollout.routed_table().is_some() && changed.routed_table().is_none() => {
                self.refuse(proposal, anyhow!("{program} was not found, or is not an executable file").into());
            }
            (Ok(()), _) => self.store_first(&changed, proposal),
        }
    }

    fn store_first(&mut self, changed: &Rollout, proposal: Proposal) {
        let state = self.writer.as_ref().map(|_| self.state(changed, proposal.new.as_ref()));
        match self.writer.as_mut().zip(state) {
            Some((writer, state)) if !writer.has_stored(&state) => writer.begin(state, Some(proposal)),
            _ => self.conclude(Some(proposal), Ok(())),
        }
    }

    /// After a write. Replicas may have failed meanwhile, so the change is judged again.
    pub(super) fn conclude(&mut self, proposal: Option<Proposal>, written: io::Result<()>) {
        let Some(proposal) = proposal else { return };
        if let Err(error) = written {
            return self.refuse(proposal, Refused::NotStored(error));
        }
        let was_serving = self.rollout.routed_table().is_some();
        let applied =
            self.rollout.apply(&proposal.change, proposal.strategy, Instant::now(), &summaries(&self.revisions));
        if let Err(rejected) = applied {
            return self.refuse(proposal, rejected.into());
        }
        let Proposal { change, strategy, new, reply } = proposal;
        let named: Vec<RevisionId> = match change {
            Change::Rollback(id) => vec![id],
            Change::Traffic(shares) => shares.iter().filter(|it| it.percent.get() > 0).map(|it| it.revision).collect(),
            _ => new.iter().map(|new| new.id).collect(),
        };
        self.revisions.extend(new.map(|new| (new.id, new)));
        let started = named.into_iter().find(|&id| self.rollout.role(id).is_some_and(|role| role.is_starting()));
        let displaces = started.is_some() && was_serving && strategy == Strategy::Restart;
        if displaces && self.settings.strategy == Strategy::Auto && !std::mem::replace(&mut self.told_of_restarts, true)
        {
            let why = match self.obstacle {
                Some(Obstacle::FixedPort(port)) => format!(" (it holds port {port})"),
                Some(Obstacle::FolderLock) | None => String::new(),
            };
            warn!(
                "the app cannot run twice{why}, so the old version cannot be kept: it is stopped first, and requests wait"
            );
        }
        let start = started.and_then(|id| Some(Start { id, displaces, output: self.revisions.get(&id)?.log.follow() }));
        self.replies.extend(reply.map(|reply| (reply, Ok(start))));
    }

    fn refuse(&mut self, Proposal { change, reply, .. }: Proposal, refused: Refused) {
        match (reply, &change) {
            (Some(reply), _) => return self.replies.push((reply, Err(refused))),
            (None, Change::Promote(id)) if self.rollout.role(*id).is_some_and(|role| role.is_starting()) => {
                let failure = Verdict::fails(Reason::RevisionFailed, refused.to_string());
                self.revisions.entry(*id).and_modify(|revision| revision.failure = Some(failure));
            }
            (None, _) => debug!("a deploy goes no further: {refused}"),
        }
        self.rollout.give_up(&change);
    }
}
