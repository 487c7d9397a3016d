//! Choosing the one replica that acts, by a Lease.
//!
//! kube has no election, and the crates for it either go on acting when a renewal fails or take a Lease without checking
//! its version. Every write of the controller is safe to repeat, so a short overlap of two replicas does no harm.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, warn};

use crate::pacing::{CallError, call};

/// How long after its last renewal a Lease may be taken.
const DURATION: Duration = Duration::from_secs(15);
/// A holder that has not renewed for this long stops acting, well before another may begin.
const RENEW_DEADLINE: Duration = Duration::from_secs(12);
const RENEW_EVERY: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_secs(1);
const COMPLAIN_EVERY: Duration = Duration::from_secs(30);
/// A Lease this old by the holder's own stamp has run out, however wrong that clock was.
const CERTAINLY_EXPIRED: Duration = Duration::from_secs(60);

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// The Lease as last read, and since when it has been so. That is measured on our clock, since another's may be wrong.
    seen: Option<(LeaseSpec, Instant)>,
    may_hold: bool,
}

impl Election {
    pub fn new(client: Client, namespace: &str, name: String) -> Self {
        let identity = format!("{}_{:016x}", std::env::var("HOSTNAME").unwrap_or_default(), fastrand::u64(..));
        Self { api: Api::namespaced(client, namespace), name, identity, seen: None, may_hold: false }
    }

    pub async fn win(&mut self) {
        let mut complained: Option<Instant> = None;
        loop {
            match self.try_hold().await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error)
                    if error.code() == Some(409) || complained.is_some_and(|at| at.elapsed() < COMPLAIN_EVERY) =>
                {
                    debug!("cannot take the Lease: {error}");
                }
                Err(error) => {
                    complained = Some(Instant::now());
                    warn!("cannot take the Lease {}, so nothing is reported yet: {error}", self.name);
                }
            }
            sleep(POLL).await;
        }
    }

    /// Renews the Lease, and resolves when it is lost.
    pub async fn hold(&mut self) {
        let mut renewed = Instant::now();
        let mut pause = RENEW_EVERY;
        loop {
            sleep(pause).await;
            let began = Instant::now();
            (renewed, pause) = match timeout_at(renewed + RENEW_DEADLINE, self.try_hold()).await {
                Ok(Ok(true)) => (began, RENEW_EVERY),
                Ok(Err(error)) if began < renewed + RENEW_DEADLINE => {
                    warn!("cannot renew the Lease: {error}");
                    (renewed, POLL)
                }
                _ => return,
            };
        }
    }

    /// Lets another replica begin at once.
    pub async fn resign(self) {
        if !self.may_hold {
            return;
        }
        let releasing = async {
            let mut lease = self.api.get(&self.name).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = timeout(RENEW_EVERY, releasing).await.unwrap_or_else(|late| Err(late.into())) {
            warn!("cannot give up the Lease, so the next replica has to wait for it to run out: {error}");
        }
    }

    /// Takes or renews the Lease, unless another replica has it.
    async fn try_hold(&mut self) -> Result<bool, CallError> {
        let existing = call(self.api.get_opt(&self.name)).await?;
        let is_new = existing.is_none();
        let mut lease = existing.unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        let spec = lease.spec.get_or_insert_default();
        let now = Timestamp::now();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            self.seen.take_if(|(seen, _)| seen != spec);
            let unchanged_for = self.seen.get_or_insert_with(|| (spec.clone(), Instant::now())).1.elapsed();
            let is_stale = spec.renew_time.as_ref().is_none_or(|renewed| renewed.0 < now - CERTAINLY_EXPIRED);
            if spec.holder_identity.as_ref().is_some_and(|it| !it.is_empty()) && unchanged_for < DURATION && !is_stale {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(MicroTime(now));
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = Some(MicroTime(now));
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        // The Lease carries the version that was read, so of two replicas that try at once, one gets a conflict.
        let params = PostParams::default();
        if is_new {
            call(self.api.create(&params, &lease)).await?;
        } else {
            call(self.api.replace(&self.name, &params, &lease)).await?;
        }
        self.may_hold = true;
        Ok(true)
    }
}
