//! `clean-up`: takes back what the controller has written, since nothing keeps it true once that is gone.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client, ResourceExt,
    api::{ListMeta, ListParams, Patch},
};
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use crate::{
    condition::REPLICAS_HEALTHY,
    pacing::{CallError, RateLimit, back_off, call},
    reconcile::{WAKE_LABEL, patch_params, replace_conditions},
    resources::Revision,
    settings::ControllerSettings,
    watch::{PAGE_SIZE, api},
};

const ATTEMPTS: u32 = 8;
const PASSES: usize = 5;
const PASS_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(client: &Client, settings: &ControllerSettings) -> anyhow::Result<()> {
    let rate = RateLimit::new(settings.write_rate);
    // An update by Knative that was under way can put its copy of a condition back.
    for _ in 0..PASSES {
        let revisions = clear_revisions(client, settings, &rate).await?;
        let deployments = clear_deployments(client, settings, &rate).await?;
        if revisions + deployments == 0 {
            return Ok(());
        }
        info!("cleared {revisions} Revisions and {deployments} Deployments");
        sleep(PASS_PAUSE).await;
    }
    anyhow::bail!("what is cleared keeps coming back; is another controller running?")
}

fn next_page(this: ListParams, list: ListMeta) -> Option<ListParams> {
    list.continue_.filter(|token| !token.is_empty()).map(|token| this.continue_token(&token))
}

async fn clear_revisions(client: &Client, settings: &ControllerSettings, rate: &RateLimit) -> anyhow::Result<usize> {
    let mut cleared = 0;
    let mut next = Some(ListParams::default().limit(PAGE_SIZE));
    while let Some(page) = next {
        let list = match call(api::<Revision>(client, settings).list(&page)).await {
            // Knative has been removed first.
            Err(error) if error.code() == Some(404) => break,
            list => list.context("cannot list the Revisions")?,
        };
        for revision in list.items.iter().filter(|revision| revision.condition(REPLICAS_HEALTHY).is_some()) {
            let api = Api::namespaced(client.clone(), &revision.namespace().unwrap_or_default());
            let name = revision.name_any();
            persist(rate, || remove_condition(&api, &name)).await.with_context(|| format!("cannot clear {name}"))?;
            cleared += 1;
        }
        next = next_page(page, list.metadata);
    }
    Ok(cleared)
}

async fn clear_deployments(client: &Client, settings: &ControllerSettings, rate: &RateLimit) -> anyhow::Result<usize> {
    let params = patch_params();
    let unlabel = Patch::Merge(json!({"metadata": {"labels": {WAKE_LABEL: null}}}));
    let mut cleared = 0;
    let mut next = Some(ListParams::default().limit(PAGE_SIZE).labels(WAKE_LABEL));
    while let Some(page) = next {
        let list = call(api::<Deployment>(client, settings).list_metadata(&page))
            .await
            .context("cannot list the Deployments")?;
        for deployment in &list.items {
            let api: Api<Deployment> = Api::namespaced(client.clone(), &deployment.namespace().unwrap_or_default());
            let name = deployment.name_any();
            let patch = || async { call(api.patch_metadata(&name, &params, &unlabel)).await.map(drop) };
            persist(rate, patch).await.with_context(|| format!("cannot clear {name}"))?;
            cleared += 1;
        }
        next = next_page(page, list.metadata);
    }
    Ok(cleared)
}

async fn remove_condition(api: &Api<Revision>, name: &str) -> Result<(), CallError> {
    let revision = call(api.get(name)).await?;
    let others: Vec<_> =
        revision.status.conditions.iter().filter(|condition| condition.kind != REPLICAS_HEALTHY).collect();
    replace_conditions(api, &revision, &others).await.map(drop)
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
