//! `--dir`, `--env` and `--env-file`, which `run` and `deploy` share.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

use super::flags::Launch;
use crate::process::{EnvFile, SpecChanges, Template, Variables};

impl Launch {
    /// With the env file's warnings. No message quotes a value, or text that could be one.
    pub fn changes(self) -> anyhow::Result<(SpecChanges, Vec<String>)> {
        let variables = self.env.iter().map(|pair| parse_pair(pair)).collect::<anyhow::Result<Variables>>()?;
        let mut env_file = None;
        let mut warnings = Vec::new();
        if let Some(path) = &self.env_file {
            let flag = format!("--env-file {}", path.display());
            let (file, found) = EnvFile::read(path, &variables, &BTreeMap::new()).context(flag.clone())?;
            warnings.extend(found.iter().map(|warning| format!("{flag}: {warning}")));
            env_file = Some(EnvFile { path: absolute(path)?, ..file });
        }
        let folder = self.dir.as_deref().map(absolute).transpose()?;
        Ok((SpecChanges { folder, command: self.command, env_file, variables }, warnings))
    }
}

fn parse_pair(pair: &str) -> anyhow::Result<(String, Template)> {
    let (name, value) = pair.split_once('=').context("--env: expected NAME=VALUE")?;
    let is_name = !name.trim().is_empty() && !name.trim().contains(char::is_whitespace);
    ensure!(is_name, "--env: expected NAME=VALUE, with a name that is one word");
    Ok((name.trim().into(), Template::from_value(value)))
}

/// With its symlinks, and without the `.` that a user may or may not type.
fn absolute(path: &Path) -> anyhow::Result<OsString> {
    let path = if path.is_absolute() { path.into() } else { working_folder()?.join(path) };
    Ok(std::path::absolute(path)?.into())
}

/// As the user's shell names it, with its symlinks. `$PWD` is stale where something else has changed folder since.
pub fn working_folder() -> anyhow::Result<PathBuf> {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let is_here =
        |path: &PathBuf| path.is_absolute() && identity(path).is_some_and(|it| Some(it) == identity(".".as_ref()));
    let named = std::env::var_os("PWD").map(PathBuf::from).filter(is_here);
    named.map_or_else(std::env::current_dir, Ok).context("cannot find the current folder")
}
