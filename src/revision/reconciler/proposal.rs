//! A change that has been accepted, and the answer that it owes.

use tokio::sync::oneshot;

use crate::revision::{Refused, Strategy, control::Accepted, lifecycle::Revision, rollout::Change};

type ReplyTo = oneshot::Sender<Result<Accepted, Refused>>;
pub type Reply = (ReplyTo, Result<Accepted, Refused>);

/// A change on its way to the disk.
pub struct Proposal {
    pub change: Change,
    pub strategy: Strategy,
    /// For a deploy.
    pub new: Option<Revision>,
    /// `None` for the next step of a deploy, whose command has been answered.
    pub reply: Option<ReplyTo>,
}
