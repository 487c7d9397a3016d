//! The few fields of Pods, Revisions and Events that the controller reads. The rest is skipped while parsing, to save
//! memory.

use std::{collections::BTreeMap, net::IpAddr, time::SystemTime};

use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::Time};
use kube::{api::ObjectMeta, runtime::reflector::ObjectRef};
use md5::{Digest, Md5};
use serde::{Deserialize, Deserializer, Serialize};

use crate::container::{ContainerStatus, or_empty, parse_time};

pub const KNATIVE_API: &str = "serving.knative.dev/v1";
pub const REVISION_LABEL: &str = "serving.knative.dev/revision";
const REVISION_UID_LABEL: &str = "serving.knative.dev/revisionUID";
const SERVICE_LABEL: &str = "serving.knative.dev/service";
const SERVICE_UID_LABEL: &str = "serving.knative.dev/serviceUID";

macro_rules! resource {
    ($type:ident, $api_version:expr, $group:literal, $kind:literal, $plural:literal) => {
        impl k8s_openapi::Resource for $type {
            const API_VERSION: &str = $api_version;
            const GROUP: &str = $group;
            const KIND: &str = $kind;
            const VERSION: &str = "v1";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $type {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
resource!(Pod, "v1", "", "Pod", "pods");
resource!(KubeletEvent, "v1", "", "Event", "events");
resource!(Revision, KNATIVE_API, "serving.knative.dev", "Revision", "revisions");

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "pod_metadata")]
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "or_empty")]
    spec: PodSpec,
    #[serde(deserialize_with = "or_empty")]
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    #[serde(deserialize_with = "or_empty")]
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "or_empty")]
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    name: String,
    container_port: u16,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    #[serde(deserialize_with = "or_empty")]
    conditions: Vec<Condition>,
    #[serde(deserialize_with = "or_empty")]
    container_statuses: Vec<ContainerStatus>,
    #[serde(deserialize_with = "or_empty")]
    init_container_statuses: Vec<ContainerStatus>,
}

/// Whether a container is meant to keep running, or to finish before the others start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Server,
    Init,
}

/// A Knative object that a pod's labels name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub name: String,
    pub uid: Option<String>,
}

impl Pod {
    fn owner(&self, name_label: &str, uid_label: &str) -> Option<Owner> {
        let labels = self.metadata.labels.as_ref()?;
        let value = |label| labels.get(label).filter(|value| !value.is_empty()).cloned();
        Some(Owner { name: value(name_label)?, uid: value(uid_label) })
    }

    pub fn revision(&self) -> Option<Owner> {
        self.owner(REVISION_LABEL, REVISION_UID_LABEL)
    }

    /// A Revision made by a bare Configuration has none.
    pub fn service(&self) -> Option<Owner> {
        self.owner(SERVICE_LABEL, SERVICE_UID_LABEL)
    }

    pub fn revision_ref(&self) -> Option<ObjectRef<Revision>> {
        Some(ObjectRef::new(&self.revision()?.name).within(self.metadata.namespace.as_ref()?))
    }

    /// Being deleted, evicted, or stopped with its node. Its containers were told to exit, so that is not their failure.
    pub fn is_leaving(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || ["Failed", "Succeeded"].contains(&self.status.phase.as_str())
    }

    pub fn containers(&self) -> impl Iterator<Item = (&ContainerStatus, Role)> {
        let role = |status: &ContainerStatus| {
            let spec = self.spec.init_containers.iter().find(|container| container.name == status.name);
            if spec.is_some_and(|it| it.restart_policy.as_deref() == Some("Always")) {
                Role::Server
            } else {
                Role::Init
            }
        };
        let init = self.status.init_container_statuses.iter().map(move |status| (status, role(status)));
        init.chain(self.status.container_statuses.iter().map(|status| (status, Role::Server)))
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    fn is_true(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == Status::True)
    }

    pub fn scheduling_refusal(&self) -> Option<&Condition> {
        self.condition("PodScheduled").filter(|scheduled| scheduled.status == Status::False)
    }

    /// kubelet makes a pod's network only once its volumes are mounted.
    pub fn has_its_volumes(&self) -> bool {
        self.is_true("PodReadyToStartContainers")
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.status.pod_ip.parse().ok()
    }

    pub fn app_port(&self) -> Option<u16> {
        let mut ports = self.spec.containers.iter().flat_map(|container| &container.ports);
        ports.find(|port| port.name == "user-port").map(|port| port.container_port)
    }

    pub fn is_ready(&self) -> bool {
        self.is_true("Ready")
    }

    pub fn readiness_changed(&self) -> Option<SystemTime> {
        parse_time(self.condition("Ready")?.last_transition_time.as_deref())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletEvent {
    #[serde(deserialize_with = "bare_metadata")]
    pub metadata: ObjectMeta,
    pub involved_object: InvolvedObject,
    pub reason: String,
    pub message: String,
    pub last_timestamp: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct InvolvedObject {
    pub uid: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Revision {
    #[serde(deserialize_with = "bare_metadata")]
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "or_empty")]
    pub status: RevisionStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct RevisionStatus {
    #[serde(deserialize_with = "or_empty")]
    pub conditions: Vec<Condition>,
}

impl Revision {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn readiness(&self) -> &Status {
        self.condition("Ready").map_or(&Status::Unknown, |ready| &ready.status)
    }

    /// For a Revision with no ready pod: whether Knative has marked it failed, or has stopped waiting for it to come up
    /// from zero. It calls the second `TimedOut` only for a moment, and then `NoTraffic`.
    pub fn is_given_up(&self) -> bool {
        *self.readiness() == Status::False
            || self.condition("Active").is_some_and(|active| active.status == Status::False)
    }
}

/// The name that Knative gives a Revision's Deployment. It shortens one that would pass 63 characters with a digest.
pub fn deployment_name(revision: &str) -> String {
    const SUFFIX: &str = "-deployment";
    if revision.len() + SUFFIX.len() <= 63 {
        return format!("{revision}{SUFFIX}");
    }
    format!("{revision:.20}{}{SUFFIX}", hex::encode(Md5::digest(revision)))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub severity: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<String>,
    /// Knative's conditions are written back with ours, so nothing of them may be lost.
    #[serde(flatten)]
    pub other: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Status {
    True,
    False,
    #[default]
    Unknown,
    /// The schemas allow any text, and one odd object must not stop the watch of all.
    #[serde(untagged)]
    Other(String),
}

/// Without annotations and managed fields, which are most of an object's metadata.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    deletion_timestamp: Option<Time>,
    labels: Option<BTreeMap<String, String>>,
}

fn pod_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let Metadata { name, namespace, uid, resource_version, deletion_timestamp, labels } = or_empty(deserializer)?;
    Ok(ObjectMeta { name, namespace, uid, resource_version, deletion_timestamp, labels, ..ObjectMeta::default() })
}

/// Every Revision stays in memory, so its labels go too.
fn bare_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    Ok(ObjectMeta { labels: None, ..pod_metadata(deserializer)? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_name_is_shortened_as_knative_does() {
        assert_eq!(deployment_name(&"a".repeat(52)), "a".repeat(52) + "-deployment");
        assert_eq!(deployment_name(&"a".repeat(53)), "a".repeat(20) + "e9e7e260dce84ffa6e0e7eb5fd9d37fc-deployment");
    }

    #[test]
    fn another_writers_condition_is_written_back_as_it_came() {
        let condition = json!({"type": "Odd", "status": "Maybe", "message": "", "observedGeneration": 3});
        let parsed: Condition = serde_json::from_value(condition.clone()).unwrap();
        assert_eq!(serde_json::to_value(parsed).unwrap(), condition);
    }
}
