//! The variables that Knative's controller gives its sidecar. Each error names its variable.

use std::{collections::HashMap, fmt::Display, str::FromStr, time::Duration};

use anyhow::{Context, anyhow, bail};
use serde_json::Value;

use crate::{
    probe::{Probe, kubernetes},
    proxy::Timeouts,
};

/// The process's environment, or a test's.
pub struct Variables(HashMap<String, String>);

/// Which Knative has made the pod, as far as its variables tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Before1_19,
    Current,
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Variables {
    pub fn of_process() -> Self {
        std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
            .collect()
    }

    /// The controller sets every variable, so empty is how it says "not set".
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn release(&self) -> Release {
        let older = ["SERVING_REQUEST_METRICS_BACKEND", "SERVING_ENABLE_REQUEST_LOG", "TRACING_CONFIG_BACKEND"];
        let is_older =
            self.get("OBSERVABILITY_CONFIG").is_none() && older.iter().any(|name| self.0.contains_key(*name));
        if is_older { Release::Before1_19 } else { Release::Current }
    }

    /// For a text whose spaces matter.
    pub fn verbatim(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn required(&self, name: &str) -> anyhow::Result<String> {
        self.0.get(name).cloned().with_context(|| format!("required key {name} missing value"))
    }

    pub fn parse<T: FromStr<Err: Display>>(&self, name: &str) -> anyhow::Result<Option<T>> {
        self.get(name)
            .map(|value| value.parse().map_err(|error| anyhow!("{name}: {value:?} is not valid: {error}")))
            .transpose()
    }

    fn required_number<T: FromStr<Err: Display>>(&self, name: &str) -> anyhow::Result<T> {
        self.required(name)?;
        self.parse(name)?.with_context(|| format!("{name}: it is empty, but must be a number"))
    }

    /// In Go's spellings.
    pub fn flag(&self, name: &str) -> anyhow::Result<bool> {
        match self.get(name).map(str::to_ascii_lowercase).as_deref() {
            Some("1" | "t" | "true") => Ok(true),
            Some("0" | "f" | "false") | None => Ok(false),
            Some(other) => bail!("{name}: {other:?} is not true or false"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub namespace: String,
    pub service: String,
    pub configuration: String,
    pub revision: String,
    pub pod: String,
    pub pod_ip: String,
}

#[derive(Debug)]
pub struct Environment {
    pub identity: Identity,
    pub serving_port: u16,
    pub tls_port: u16,
    pub user_port: u16,
    pub concurrency: usize,
    pub timeouts: Timeouts,
    pub revision_timeout: Option<Duration>,
    /// The Revision has asked for responses that begin before their requests have ended.
    pub is_full_duplex: bool,
    /// Empty means always ready.
    pub probes: Vec<Probe>,
}

impl Environment {
    pub fn read(variables: &Variables) -> anyhow::Result<Self> {
        let identity = Identity {
            namespace: variables.required("SERVING_NAMESPACE")?,
            service: variables.get("SERVING_SERVICE").unwrap_or_default().into(),
            configuration: variables.required("SERVING_CONFIGURATION")?,
            revision: variables.required("SERVING_REVISION")?,
            pod: variables.required("SERVING_POD")?,
            pod_ip: variables.required("SERVING_POD_IP")?,
        };
        variables.required("SERVING_LOGGING_CONFIG")?;
        variables.required("SERVING_LOGGING_LEVEL")?;
        let is_full_duplex = variables.flag("ENABLE_HTTP_FULL_DUPLEX")?;
        let unless_zero = |seconds: u32| (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        let revision_timeout = unless_zero(variables.required_number("REVISION_TIMEOUT_SECONDS")?);
        let mut timeouts = Timeouts {
            total: revision_timeout,
            response_start: variables.parse("REVISION_RESPONSE_START_TIMEOUT_SECONDS")?.and_then(unless_zero),
            idle: variables.parse("REVISION_IDLE_TIMEOUT_SECONDS")?.and_then(unless_zero),
        };
        if variables.release() == Release::Before1_19 {
            // There a response that has begun may go on for as long as it likes, and model servers' streams rely on that.
            timeouts.response_start = timeouts.total.take().into_iter().chain(timeouts.response_start).min();
        }
        let is_list = variables.flag("ENABLE_MULTI_CONTAINER_PROBES")?;
        let probes = variables.get("SERVING_READINESS_PROBE").map(|json| parse_probes(json, is_list));
        let mut probes = probes.transpose().context("SERVING_READINESS_PROBE")?.unwrap_or_default();
        if variables.flag("ENABLE_HTTP2_AUTO_DETECTION")? {
            for probe in &mut probes {
                probe.detect_h2c();
            }
        }
        Ok(Self {
            identity,
            serving_port: variables.required_number("QUEUE_SERVING_PORT")?,
            tls_port: variables.required_number("QUEUE_SERVING_TLS_PORT")?,
            user_port: variables.required_number("USER_PORT")?,
            concurrency: variables.required_number("CONTAINER_CONCURRENCY")?,
            timeouts,
            revision_timeout,
            is_full_duplex,
            probes,
        })
    }
}

fn parse_probes(json: &str, is_list: bool) -> anyhow::Result<Vec<Probe>> {
    let probes = match (serde_json::from_str(json)?, is_list) {
        (Value::Array(probes), true) => probes,
        (probe @ (Value::Object(_) | Value::Null), false) | (probe @ Value::Null, true) => vec![probe],
        (_, true) => bail!("expected a JSON array, since ENABLE_MULTI_CONTAINER_PROBES is true"),
        (_, false) => bail!("expected a JSON object, since ENABLE_MULTI_CONTAINER_PROBES is false"),
    };
    probes.into_iter().filter(|probe| !probe.is_null()).map(kubernetes::from_controller).collect()
}
