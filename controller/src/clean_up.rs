//! `clean-up`: takes back what the controller has written, since nothing keeps it true once that is gone.

use anyhow::Context;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch},
};
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use crate::{
    Settings,
    condition::REPLICAS_HEALTHY,
    pacing::{CallError, RateLimit, back_off, call},
    reconcile::{WAKE_LABEL, patch_params},
    resources::Revision,
    watch::{PAGE_SIZE, api},
};

const ATTEMPTS: u32 = 8;

pub async fn run(client: &Client, settings: &Settings) -> anyhow::Result<()> {
    let (rate, page) = (RateLimit::new(settings.write_rate), ListParams::default().limit(PAGE_SIZE));
    let (mut revisions, mut deployments, mut next) = (0, 0, Some(page.clone()));
    while let Some(this) = next.take() {
        let list = match call(api::<Revision>(client, settings).list(&this)).await {
            // Knative has been removed first.
            Err(error) if error.code() == Some(404) => break,
            list => list.context("cannot list the Revisions")?,
        };
        for revision in list.items.iter().filter(|revision| revision.condition(REPLICAS_HEALTHY).is_some()) {
            let api = Api::namespaced(client.clone(), &revision.namespace().unwrap_or_default());
            let name = revision.name_any();
            persist(&rate, || remove_condition(&api, &name)).await.with_context(|| format!("cannot clear {name}"))?;
            revisions += 1;
        }
        next =
            list.metadata.continue_.filter(|token| !token.is_empty()).map(|token| page.clone().continue_token(&token));
    }
    // Each page takes its Deployments out of the next.
    let (labelled, unlabel) =
        (page.labels(WAKE_LABEL), Patch::Merge(json!({"metadata": {"labels": {WAKE_LABEL: null}}})));
    loop {
        let list = call(api::<Deployment>(client, settings).list_metadata(&labelled)).await;
        let list = list.context("cannot list the Deployments")?;
        for deployment in &list.items {
            let api: Api<Deployment> = Api::namespaced(client.clone(), &deployment.namespace().unwrap_or_default());
            let (name, params) = (deployment.name_any(), patch_params());
            let patch = || async { call(api.patch_metadata(&name, &params, &unlabel)).await.map(drop) };
            persist(&rate, patch).await.with_context(|| format!("cannot clear {name}"))?;
            deployments += 1;
        }
        if list.metadata.continue_.is_none_or(|token| token.is_empty()) {
            info!("cleared {revisions} Revisions and {deployments} Deployments");
            return Ok(());
        }
    }
}

async fn remove_condition(api: &Api<Revision>, name: &str) -> Result<(), CallError> {
    let Revision { metadata, mut status } = call(api.get(name)).await?;
    status.conditions.retain(|condition| condition.kind != REPLICAS_HEALTHY);
    let patch = json!({"metadata": {"resourceVersion": metadata.resource_version}, "status": {"conditions": status.conditions}});
    call(api.patch_status(name, &patch_params(), &Patch::Merge(patch))).await.map(drop)
}

/// An object that has gone needs no clearing.
async fn persist<F: Future<Output = Result<(), CallError>>>(
    rate: &RateLimit,
    write: impl Fn() -> F,
) -> Result<(), CallError> {
    let mut failures = 0;
    loop {
        rate.turn().await;
        match write().await {
            Err(error) if error.code() == Some(404) => return Ok(()),
            Err(error) if failures < ATTEMPTS && error.code() != Some(403) => sleep(back_off(failures)).await,
            result => return result,
        }
        failures += 1;
    }
}
