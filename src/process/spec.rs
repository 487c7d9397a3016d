//! What a revision runs: a folder, a command and variables, fixed when it is created.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::{EnvFile, Environment, Template, Variables, is_shell};

/// A spec has no `Debug`, since variables hold secrets.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Spec {
    /// Absolute, but with its symlinks, so that the next revision follows them anew.
    pub named_folder: PathBuf,
    pub folder: PathBuf,
    pub command: Vec<OsString>,
    /// The command's first word, with its folder resolved if it names one.
    pub program: PathBuf,
    pub environment: Environment,
}

/// What a new revision does not inherit.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SpecChanges {
    /// Absolute. Not a `PathBuf`, which serde takes only as UTF-8.
    pub folder: Option<OsString>,
    /// Empty keeps the command.
    pub command: Vec<OsString>,
    pub env_file: Option<EnvFile>,
    pub variables: Variables,
}

impl Spec {
    /// The spec of the next revision. It blocks on the file system.
    pub fn with(&self, changes: SpecChanges, warnings: &mut Vec<String>) -> anyhow::Result<Self> {
        let mut named_folder = changes.folder.map_or_else(|| self.named_folder.clone(), PathBuf::from);
        let folder = resolve_folder(&named_folder)?;
        // To name the folder that serves is to stay there for now. The next deploy has to follow the symlink again.
        if folder == self.folder && !named_folder.is_symlink() && self.named_folder.is_symlink() {
            named_folder.clone_from(&self.named_folder);
        }
        let command = if changes.command.is_empty() { self.command.clone() } else { changes.command };
        ensure!(!command.is_empty(), "there is no command");
        let environment = self.environment.with(changes.variables, changes.env_file, warnings)?;
        Ok(Self { named_folder, folder, environment, ..Self::default() }.running(command))
    }

    /// Another command, in the same folder and with the same variables. It blocks on the file system.
    pub fn running(self, command: Vec<OsString>) -> Self {
        let program = command.first().map(|word| resolve_program(&self.folder, word)).unwrap_or_default();
        Self { command, program, ..self }
    }

    pub fn words(&self) -> Vec<String> {
        self.command.iter().map(|word| word.to_string_lossy().into()).collect()
    }

    /// For the log. A first word that is really a variable, or a whole command in quotes, is cut before its secrets.
    pub fn program_name(&self) -> String {
        let word = self.command.first().map(|word| word.to_string_lossy()).unwrap_or_default();
        match word.find(|character: char| character == '=' || character.is_whitespace()) {
            Some(end) => format!("{}…", &word[..word.ceil_char_boundary(end + 1)]),
            _ => word.into(),
        }
    }

    /// Its command and the values of its variables, to search. They hold secrets.
    pub fn settings(&self) -> String {
        let values = self.environment.variables().into_values().map(|value| value.fill(0));
        self.words().into_iter().chain(values).collect::<Vec<_>>().join(" ")
    }

    /// As in `NAME=value program`.
    pub fn begins_with_variable(&self) -> bool {
        let name = self.command.first().and_then(|word| Some(word.to_str()?.split_once('=')?.0));
        name.is_some_and(|name| name.chars().all(|character| character.is_alphanumeric() || character == '_'))
    }

    /// It blocks on the file system.
    pub fn check_folder(&self) -> anyhow::Result<()> {
        resolve_folder(&self.folder).map(drop)
    }

    /// It blocks on the file system.
    pub fn has_program(&self) -> bool {
        let own = self.environment.variables().get(&"PATH".to_owned()).map(|path| OsString::from(path.fill(0)));
        let path = own.or_else(|| std::env::var_os("PATH"));
        // Without a `PATH` the C library has a default, which is not known here.
        path.is_none() || which::which_in(&self.program, path, &self.folder).is_ok()
    }

    pub(super) fn command(&self, port: u16) -> Command {
        let mut command = Command::new(&self.program);
        command.args(with_port(&self.command, port).iter().skip(1)).env("PWD", &self.folder);
        if !is_current(&self.folder) {
            command.current_dir(&self.folder);
        }
        // Python holds its output back when that is a pipe.
        if std::env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        command.envs(self.environment.variables().into_iter().map(|(name, value)| (name, value.fill(port))));
        command.env("PORT", port.to_string());
        command
    }
}

/// A process can be in a folder that it may not enter by name, as after `sudo -u`.
fn is_current(folder: &Path) -> bool {
    std::env::current_dir().is_ok_and(|current| current == folder)
}

fn resolve_folder(named: &Path) -> anyhow::Result<PathBuf> {
    if is_current(named) {
        return Ok(named.into());
    }
    let folder = named.canonicalize().with_context(|| format!("cannot use the folder {}", named.display()))?;
    ensure!(folder.is_dir(), "{} is not a folder", named.display());
    Ok(folder)
}

/// The file itself stays a link if it is one: a virtual environment's `python` goes by where it was called.
fn resolve_program(folder: &Path, program: &OsStr) -> PathBuf {
    if !program.as_encoded_bytes().contains(&b'/') {
        return program.into();
    }
    let path = folder.join(program);
    let resolved = path.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)));
    resolved.unwrap_or_else(|| program.into())
}

/// Puts the port into the words that are not scripts. A script's own shell or interpreter reads `$PORT`.
fn with_port(command: &[OsString], port: u16) -> Vec<OsString> {
    let mut is_in_shell = false;
    let mut is_script = false;
    let replace = |word: &OsString| {
        let Some(text) = word.to_str() else { return word.clone() };
        let takes_script = is_in_shell && text.starts_with('-') && !text.starts_with("--") && text.contains('c');
        is_in_shell |= is_shell(text);
        let keep = std::mem::replace(&mut is_script, takes_script) || text.contains(char::is_whitespace);
        if keep { word.clone() } else { Template::from_argument(text).fill(port).into() }
    };
    command.iter().map(replace).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_goes_into_plain_words_and_never_into_scripts() {
        for (command, expected) in [
            ("uvicorn|--port|$PORT", "uvicorn|--port|81"),
            ("app|--bind=:$(PORT)|${PORT}/x,$PORT", "app|--bind=:81|81/x,81"),
            ("app|${PORT:-8080}|:${PORT-1}/|${PORT:=${A:-1}}|${PORT:?}", "app|81|:81/|81|81"),
            ("app|${PORTAL:-1}|${PORT:-1|${PORT%1}", "app|${PORTAL:-1}|${PORT:-1|${PORT%1}"),
            ("app|$PORTAL|$PORT_2|$HOME|5$", "app|$PORTAL|$PORT_2|$HOME|5$"),
            ("node|-e|listen( $PORT )", "node|-e|listen( $PORT )"),
            ("/bin/sh|-ec|PORT=1;./$PORT|name|$PORT", "/bin/sh|-ec|PORT=1;./$PORT|name|81"),
            ("server|-c|$PORT", "server|-c|81"),
        ] {
            let words: Vec<OsString> = command.split('|').map(Into::into).collect();
            assert_eq!(with_port(&words, 81).join(OsStr::new("|")), expected);
        }
    }
}
