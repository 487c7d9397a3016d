//! Kubernetes-style conditions.

use std::{fmt, str::FromStr, sync::Arc, time::SystemTime};

use serde::{
    Deserialize, Serialize,
    de::value::{self, StrDeserializer},
};

/// Knative's wording, for the conditions.
pub const CONTAINER_FAILED: &str = "Container failed with: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    True,
    False,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Reason {
    Deploying,
    ProbeFailed,
    LivenessProbeFailed,
    StartupProbeFailed,
    Unreachable,
    ExitCode(i32),
    #[serde(rename = "OOMKilled")]
    OomKilled,
    RevisionCreationRetrying,
    RevisionFailed,
    ProgressDeadlineExceeded,
    BeforeCommandFailed,
    ErrorRateExceeded,
    Draining,
    Retired,
    Superseded,
    Cancelled,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ExitCode(code) => write!(f, "ExitCode{code}"),
            Self::OomKilled => f.write_str("OOMKilled"),
            named => write!(f, "{named:?}"),
        }
    }
}

impl FromStr for Reason {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix("ExitCode") {
            Some(code) => code.parse().ok().map(Self::ExitCode),
            None => Self::deserialize(StrDeserializer::<value::Error>::new(text)).ok(),
        }
        .ok_or("unknown reason")
    }
}

/// An explanation in a form for each audience, because the app's command and its output can hold secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    public: String,
    for_owner: Option<Arc<str>>,
    with_output: Option<Arc<str>>,
}

impl Message {
    pub(super) fn new(public: String, with_output: String) -> Self {
        Self { with_output: Some(with_output.into()), ..public.into() }
    }

    /// The app's last output under an explanation.
    pub fn with_output(public: String, output: &str) -> Self {
        Self::new(public.clone(), format!("{public}\n{output}").trim_end().into())
    }

    /// `for_owner` quotes something that the owner typed, such as the program's name.
    pub fn private(public: String, for_owner: String) -> Self {
        Self { for_owner: Some(for_owner.into()), ..public.into() }
    }

    /// Puts the same words around each form.
    pub(super) fn map(&self, wrap: impl Fn(&str) -> String) -> Self {
        let optional = |form: &Option<Arc<str>>| form.as_deref().map(|form| wrap(form).into());
        Self {
            public: wrap(&self.public),
            for_owner: optional(&self.for_owner),
            with_output: optional(&self.with_output),
        }
    }

    /// Safe for anyone to see.
    pub fn public(&self) -> &str {
        &self.public
    }

    /// The public form without the prefix that Knative's conditions have.
    pub fn public_summary(&self) -> &str {
        self.public.trim_start_matches(CONTAINER_FAILED)
    }

    /// One line for the log and the owner's terminal. It holds none of the app's output.
    pub fn summary(&self) -> &str {
        self.for_owner.as_deref().unwrap_or_else(|| self.public_summary())
    }

    /// May quote the app's output.
    pub fn full(&self) -> &str {
        self.with_output.as_deref().or(self.for_owner.as_deref()).unwrap_or(&self.public)
    }
}

impl<T: Into<String>> From<T> for Message {
    fn from(public: T) -> Self {
        Self { public: public.into(), for_owner: None, with_output: None }
    }
}

/// What a condition says, without its history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub status: Status,
    pub reason: Option<Reason>,
    pub message: Message,
}

impl Verdict {
    pub fn holds() -> Self {
        Self { status: Status::True, reason: None, message: Message::default() }
    }

    pub fn fails(reason: Reason, message: impl Into<Message>) -> Self {
        Self { status: Status::False, reason: Some(reason), message: message.into() }
    }

    pub fn unknown(reason: Reason, message: impl Into<Message>) -> Self {
        Self { status: Status::Unknown, reason: Some(reason), message: message.into() }
    }

    /// The first False, else the first Unknown, else True.
    pub fn worst(verdicts: impl Iterator<Item = Self>) -> Self {
        let rank = |verdict: &Self| match verdict.status {
            Status::False => 0,
            Status::Unknown => 1,
            Status::True => 2,
        };
        verdicts.min_by_key(rank).unwrap_or_else(Self::holds)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub verdict: Verdict,
    pub last_transition: SystemTime,
}

impl Condition {
    pub fn update(&mut self, verdict: Verdict, now: SystemTime) {
        if verdict.status != self.verdict.status {
            self.last_transition = now;
        }
        self.verdict = verdict;
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conditions {
    pub container_healthy: Condition,
    pub ready: Condition,
}

impl Conditions {
    pub fn deploying(now: SystemTime) -> Self {
        let condition = Condition { verdict: Verdict::unknown(Reason::Deploying, "starting"), last_transition: now };
        Self { container_healthy: condition.clone(), ready: condition }
    }

    pub fn named(&self) -> [(&'static str, &Condition); 2] {
        [("ContainerHealthy", &self.container_healthy), ("Ready", &self.ready)]
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let mut ready = Conditions::deploying(at(0)).ready;
        ready.update(Verdict::fails(Reason::ExitCode(1), "a"), at(1));
        ready.update(Verdict::fails(Reason::ExitCode(2), "b"), at(2));
        assert_eq!((ready.verdict.reason, ready.last_transition), (Some(Reason::ExitCode(2)), at(1)));
        ready.update(Verdict::holds(), at(3));
        assert_eq!(ready.last_transition, at(3));
    }
}
