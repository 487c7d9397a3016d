//! Format 1 of the state file. Every later release has to open it, so it has types of its own, which no refactoring of
//! the others can change. `tests/samples/state-1.json` is an example.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStringExt,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::{Folders, Standing, State, StoredRevision};
use crate::{
    process::{self, Environment, Spec, Template},
    revision::{Share, TrafficTable, rollout::Outcome},
};

const VERSION: u64 = 1;
/// In the year 9999, the last that RFC 3339 can write.
const LATEST_TIME: u64 = 253_402_300_799;

#[derive(Deserialize)]
struct Header {
    format: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Document {
    format: u64,
    /// Percent by revision.
    traffic: BTreeMap<u64, u8>,
    revisions: Vec<Revision>,
    run_line: Launch,
    earlier_folders: Vec<EarlierFolder>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Revision {
    number: u64,
    /// In seconds since 1970.
    created: u64,
    outcome: Option<Ending>,
    failure: Option<Failure>,
    has_served: bool,
    predecessor: Option<u64>,
    guarded_against: Option<u64>,
    private_port: Option<u16>,
    launch: Launch,
    /// `None` is the document's.
    run_line: Option<Launch>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Ending {
    Replaced,
    Superseded,
    Cancelled,
    Withdrawn,
    Failed,
    RolledBack,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Failure {
    reason: String,
    message: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Launch {
    named_folder: Text,
    folder: Text,
    program: Text,
    command: Vec<Text>,
    env: Variables,
    env_files: Vec<EnvFile>,
}

/// The replica's port goes between the pieces of a value.
type Variables = BTreeMap<String, Vec<String>>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct EnvFile {
    path: Text,
    variables: Variables,
    shell: BTreeMap<String, String>,
    is_stream: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct EarlierFolder {
    folder: Text,
    revision: u64,
    standing: FolderStanding,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum FolderStanding {
    Untried,
    FailedToStart,
    Served,
    RolledBack,
}

/// A path or an argument, which need not be UTF-8.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Text {
    Utf8(String),
    Bytes(Vec<u8>),
}

impl Text {
    fn of(text: impl AsRef<OsStr>) -> Self {
        let text = text.as_ref();
        text.to_str().map_or_else(|| Self::Bytes(text.as_encoded_bytes().into()), |text| Self::Utf8(text.into()))
    }

    fn read<T: From<OsString>>(self) -> T {
        match self {
            Self::Utf8(text) => OsString::from(text).into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes).into(),
        }
    }
}

pub fn encode(state: &State) -> serde_json::Result<Vec<u8>> {
    let revision = |stored: &StoredRevision| Revision {
        number: stored.id.into(),
        created: stored.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        outcome: stored.outcome.map(|outcome| match outcome {
            Outcome::Replaced | Outcome::Displaced => Ending::Replaced,
            Outcome::Superseded => Ending::Superseded,
            Outcome::Cancelled => Ending::Cancelled,
            Outcome::Withdrawn => Ending::Withdrawn,
            Outcome::Failed => Ending::Failed,
            Outcome::RolledBack => Ending::RolledBack,
        }),
        failure: stored.failure.clone().map(|(reason, message)| Failure { reason: reason.to_string(), message }),
        has_served: stored.has_served,
        predecessor: stored.predecessor.map(Into::into),
        guarded_against: stored.guarded_against.map(Into::into),
        private_port: stored.private_port,
        launch: Launch::of(&stored.spec),
        run_line: (stored.run_line != state.run_line).then(|| Launch::of(&stored.run_line)),
    };
    let earlier_folders = state.folders.iter().map(|(folder, id, standing)| EarlierFolder {
        folder: Text::of(folder),
        revision: id.into(),
        standing: match standing {
            Standing::Untried => FolderStanding::Untried,
            Standing::FailedToStart => FolderStanding::FailedToStart,
            Standing::Served => FolderStanding::Served,
            Standing::RolledBack => FolderStanding::RolledBack,
        },
    });
    let document = Document {
        format: VERSION,
        traffic: state.table.shares().map(|share| (share.revision.into(), share.percent.get())).collect(),
        revisions: state.revisions.iter().map(revision).collect(),
        run_line: Launch::of(&state.run_line),
        earlier_folders: earlier_folders.collect(),
    };
    Ok([serde_json::to_vec_pretty(&document)?, b"\n".into()].concat())
}

pub fn decode(bytes: &[u8]) -> anyhow::Result<State> {
    const WAY_OUT: &str = "Restore it from a backup, or start over with --fresh";
    // serde's own message could quote a variable.
    let damaged = |error: serde_json::Error| {
        anyhow!("it is damaged at line {}, column {}. {WAY_OUT}", error.line(), error.column())
    };
    let Header { format } = serde_json::from_slice(bytes).map_err(damaged)?;
    ensure!(
        format <= VERSION,
        "it has format {format}, from a newer anteroom. Run that one, or start over with --fresh"
    );
    let document: Document = serde_json::from_slice(bytes).map_err(damaged)?;
    document.read().map_err(|error| anyhow!("it is damaged: {error}. {WAY_OUT}"))
}

impl Document {
    fn read(self) -> anyhow::Result<State> {
        ensure!(self.format == VERSION, "there is no format {}", self.format);
        let share =
            |(number, percent): (u64, u8)| Some(Share { revision: number.into(), percent: percent.try_into().ok()? });
        let table = match self.traffic.into_iter().map(share).collect::<Option<Vec<_>>>() {
            Some(shares) if shares.is_empty() => TrafficTable::default(),
            shares => {
                shares.and_then(|it| TrafficTable::default().with(&it).ok()).context("its shares do not add up")?
            }
        };
        let run_line = self.run_line.read()?;
        let mut folders = Folders::default();
        for EarlierFolder { folder, revision, standing } in self.earlier_folders {
            let standing = match standing {
                FolderStanding::Untried => Standing::Untried,
                FolderStanding::FailedToStart => Standing::FailedToStart,
                FolderStanding::Served => Standing::Served,
                FolderStanding::RolledBack => Standing::RolledBack,
            };
            folders.note(&folder.read::<std::path::PathBuf>(), revision.into(), standing);
        }
        let revisions =
            self.revisions.into_iter().map(|revision| revision.read(&run_line)).collect::<anyhow::Result<_>>()?;
        let state = State { revisions, table, run_line, folders };
        ensure!(state.revisions.is_sorted_by(|one, next| one.id < next.id), "its revisions are out of order");
        if let Some(id) = state.table.revisions().find(|&id| state.revision(id).is_none_or(|it| it.outcome.is_some())) {
            return Err(anyhow!("revision {id} has a share, but is missing or has ended"));
        }
        Ok(state)
    }
}

impl Revision {
    fn read(self, run_line: &Arc<Spec>) -> anyhow::Result<StoredRevision> {
        ensure!(self.created <= LATEST_TIME && self.number <= u32::MAX.into(), "a number is out of range");
        let failure = self.failure.map(|Failure { reason, message }| reason.parse().map(|reason| (reason, message)));
        Ok(StoredRevision {
            id: self.number.into(),
            created: UNIX_EPOCH + Duration::from_secs(self.created),
            spec: self.launch.read()?,
            run_line: self.run_line.map_or_else(|| Ok(Arc::clone(run_line)), Launch::read)?,
            outcome: self.outcome.map(|ending| match ending {
                Ending::Replaced => Outcome::Replaced,
                Ending::Superseded => Outcome::Superseded,
                Ending::Cancelled => Outcome::Cancelled,
                Ending::Withdrawn => Outcome::Withdrawn,
                Ending::Failed => Outcome::Failed,
                Ending::RolledBack => Outcome::RolledBack,
            }),
            failure: failure.transpose().map_err(anyhow::Error::msg)?,
            predecessor: self.predecessor.map(Into::into),
            has_served: self.has_served,
            guarded_against: self.guarded_against.map(Into::into),
            private_port: self.private_port,
        })
    }
}

impl Launch {
    fn of(spec: &Spec) -> Self {
        let variables = |variables: &process::Variables| {
            variables.iter().map(|(name, value)| (name.clone(), value.pieces())).collect()
        };
        let file = |file: &process::EnvFile| EnvFile {
            path: Text::of(&file.path),
            variables: variables(&file.variables),
            shell: file.shell.clone(),
            is_stream: file.is_stream,
        };
        Self {
            named_folder: Text::of(&spec.named_folder),
            folder: Text::of(&spec.folder),
            program: Text::of(&spec.program),
            command: spec.command.iter().map(Text::of).collect(),
            env: variables(&spec.environment.given),
            env_files: spec.environment.files.iter().map(file).collect(),
        }
    }

    fn read(self) -> anyhow::Result<Arc<Spec>> {
        ensure!(!self.command.is_empty(), "a command is empty");
        let variables = |variables: Variables| {
            variables.into_iter().map(|(name, value)| (name, Template::from_pieces(value))).collect()
        };
        let file = |EnvFile { path, variables: stored, shell, is_stream }| process::EnvFile {
            path: path.read(),
            variables: variables(stored),
            shell,
            is_stream,
        };
        Ok(Arc::new(Spec {
            named_folder: self.named_folder.read(),
            folder: self.folder.read(),
            program: self.program.read(),
            command: self.command.into_iter().map(Text::read).collect(),
            environment: Environment {
                given: variables(self.env),
                files: self.env_files.into_iter().map(file).collect(),
            },
        }))
    }
}
