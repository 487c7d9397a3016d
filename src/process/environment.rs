//! The variables that a revision adds to anteroom's own, and where each came from.
//!
//! Nothing here has `Debug`, and no message quotes a value, since variables hold secrets.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::File,
    io::Read,
    path::Path,
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::{Template, env_file};

const MAX_FILES: usize = 32;

pub type Variables = BTreeMap<String, Template>;

/// An env file as it was when it was last read.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnvFile {
    /// Absolute, with its symlinks. Not a `PathBuf`, which serde takes only as UTF-8.
    pub path: OsString,
    pub variables: Variables,
    /// What it took from the shell of whoever named it, which is gone when the file is read again.
    pub shell: BTreeMap<String, String>,
    /// The file was a pipe or the like, which has its content only once.
    pub is_stream: bool,
}

impl EnvFile {
    /// `shell` comes before this process's own variables. It blocks on the file system, and returns the warnings too.
    pub fn read(
        path: &Path,
        overrides: &Variables,
        shell: &BTreeMap<String, String>,
    ) -> anyhow::Result<(Self, Vec<String>)> {
        let file = File::open(path)?;
        let mut bytes = Vec::new();
        // `/dev/stdin` may be a plain file, but it is another one in each process.
        let is_stream =
            !file.metadata()?.is_file() || ["/dev/fd", "/dev/stdin", "/proc"].iter().any(|it| path.starts_with(it));
        file.take(env_file::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= env_file::MAX_BYTES, "it is larger than 1 MiB");
        let text = String::from_utf8(bytes).ok().context("it is not UTF-8 text; save it as that")?;
        let taken = RefCell::new(BTreeMap::new());
        let look_up = |name: &str| {
            let value = shell.get(name).cloned().or_else(|| std::env::var(name).ok())?;
            taken.borrow_mut().insert(name.to_owned(), value.clone());
            Some(value)
        };
        let env_file::Parsed { variables, warnings } = env_file::parse(&text, overrides, &look_up)?;
        Ok((Self { path: path.into(), variables, shell: taken.into_inner(), is_stream }, warnings))
    }

    /// `None` for a stream, a file that has gone, or one that only the user who named it may read.
    fn read_again(&self, overrides: &Variables) -> anyhow::Result<Option<(Self, Vec<String>)>> {
        let path = Path::new(&self.path);
        if self.is_stream || !path.is_file() {
            return Ok(None);
        }
        match Self::read(path, overrides, &self.shell) {
            Err(error) if error.is::<std::io::Error>() => {
                tracing::debug!("env file {}: {error}", path.display());
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment {
    /// A later one wins over an earlier.
    pub files: Vec<EnvFile>,
    /// By `--env`. They win over the files.
    pub given: Variables,
}

impl Environment {
    pub fn variables(&self) -> BTreeMap<&String, &Template> {
        self.files.iter().flat_map(|file| &file.variables).chain(&self.given).collect()
    }

    pub fn file(&self, path: &OsString) -> Option<&EnvFile> {
        self.files.iter().find(|file| file.path == *path)
    }

    /// The environment of the next revision. The files that it inherits are read again, which blocks on the file system.
    pub fn with(&self, given: Variables, named: Option<EnvFile>, warnings: &mut Vec<String>) -> anyhow::Result<Self> {
        let mut next = self.clone();
        if let Some(named) = &named {
            next.files.retain(|file| file.path != named.path);
            next.given.retain(|name, _| !named.variables.contains_key(name));
        }
        next.given.extend(given);
        let inherited = next.files.len();
        next.files.extend(named);
        for index in (0..inherited).rev() {
            let is_there = next.refresh(index, warnings)?;
            if !next.supplies_any(index) && (!is_there || next.files.len() > MAX_FILES) {
                next.files.remove(index);
            } else if !is_there && !next.files[index].is_stream {
                let path = next.files[index].path.display();
                warnings.push(format!("anteroom cannot read {path}, so its variables stay as they were"));
            }
        }
        ensure!(next.files.len() <= MAX_FILES, "a revision cannot have more than {MAX_FILES} env files");
        Ok(next)
    }

    /// Returns false for a file that cannot be read again, which keeps its values.
    fn refresh(&mut self, index: usize, warnings: &mut Vec<String>) -> anyhow::Result<bool> {
        let old = &self.files[index];
        let name = format!("env file {}", old.path.display());
        let Some((new, found)) = old.read_again(&self.given).with_context(|| name.clone())? else { return Ok(false) };
        warnings.extend(found.iter().map(|warning| format!("{name}: {warning}")));
        for (variable, value) in &new.variables {
            if self.given.contains_key(variable) && old.variables.get(variable) != Some(value) {
                warnings.push(format!("{name}: {variable} has changed, but --env overrides it; --env-file ends that"));
            }
        }
        self.files[index] = new;
        Ok(true)
    }

    /// The files that no longer say what was read from them. It blocks on the file system.
    pub fn outdated_files(&self) -> impl Iterator<Item = &Path> {
        let is_outdated = |file: &&EnvFile| match file.read_again(&self.given) {
            Ok(Some((now, _))) => now.variables != file.variables,
            Ok(None) => false,
            Err(error) => {
                tracing::debug!("env file {} is no longer valid: {error:#}", file.path.display());
                true
            }
        };
        self.files.iter().filter(is_outdated).map(|file| Path::new(&file.path))
    }

    /// Whether this file sets a variable that nothing overrides.
    fn supplies_any(&self, index: usize) -> bool {
        let later = || self.files[index + 1..].iter().map(|file| &file.variables).chain([&self.given]);
        self.files[index].variables.keys().any(|name| !later().any(|variables| variables.contains_key(name)))
    }

    /// This one, changed in the ways that turn `before` into `after`.
    pub fn with_edits(&self, before: &Self, after: &Self) -> Self {
        let mut next = self.clone();
        next.given.retain(|name, _| after.given.contains_key(name) || !before.given.contains_key(name));
        let edited = after.given.iter().filter(|(name, value)| before.given.get(*name) != Some(value));
        next.given.extend(edited.map(|(name, value)| (name.clone(), value.clone())));
        next.files.retain(|file| after.file(&file.path).is_some() || before.file(&file.path).is_none());
        for file in &after.files {
            match next.files.iter_mut().find(|known| known.path == file.path) {
                Some(known) => *known = file.clone(),
                None => next.files.push(file.clone()),
            }
        }
        next
    }

    /// The names that only one of the two sets, or that they set differently.
    pub fn differences(&self, other: &Self) -> BTreeSet<String> {
        let ours = self.variables();
        let theirs = other.variables();
        let differing = ours.keys().chain(theirs.keys()).filter(|name| ours.get(*name) != theirs.get(*name));
        differing.map(ToString::to_string).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn shown(environment: &Environment) -> String {
        let pairs = environment.variables().into_iter().map(|(name, value)| format!("{name}={}", value.fill(1)));
        pairs.collect::<Vec<_>>().join(" ")
    }

    fn name(environment: &Environment, path: &Path, text: &str) -> Environment {
        fs::write(path, text).unwrap();
        let (file, _) = EnvFile::read(path, &Variables::new(), &[("WHO".into(), "caller".into())].into()).unwrap();
        environment.with(Variables::new(), Some(file), &mut Vec::new()).unwrap()
    }

    #[test]
    fn files_are_read_again_in_their_order_under_the_flags_and_with_their_callers_shell() {
        let (folder, mut warnings) = (tempfile::tempdir().unwrap(), Vec::new());
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        let both = name(&name(&Environment::default(), &first, "A=1\nB=1\nGONE=1\nU=${WHO}"), &second, "B=2");
        let flagged = both.with([("A".into(), "flag".into())].into(), None, &mut warnings).unwrap();
        fs::write(&first, "A=3\nB=3\nNEW=${A}\nU=${WHO}").unwrap();
        let next = flagged.with(Variables::new(), None, &mut warnings).unwrap();
        assert_eq!((shown(&next).as_str(), warnings.len()), ("A=flag B=2 NEW=flag U=caller", 1));
        assert!(warnings.remove(0).contains("first: A has changed, but --env overrides it"));
        assert_eq!(Vec::from_iter(flagged.differences(&next)), ["GONE", "NEW"]);

        fs::remove_file(&second).unwrap();
        assert_eq!(shown(&next.with(Variables::new(), None, &mut warnings).unwrap()), shown(&next));
        assert!(warnings.len() == 1 && warnings[0].contains("second, so its variables stay"), "{warnings:?}");
        fs::write(&first, "top secret").unwrap();
        let error = format!("{:#}", next.with(Variables::new(), None, &mut warnings).err().unwrap());
        assert!(error.contains("first: line 1 is not NAME=VALUE") && !error.contains("secret"), "{error}");
    }

    #[test]
    fn a_file_is_outdated_when_its_values_differ_or_it_is_broken_but_not_when_it_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("env");
        let environment = name(&Environment::default(), &path, "A=1");
        for (text, is_outdated) in [("# the same\nA=1", false), ("A=2", true), ("broken line", true)] {
            fs::write(&path, text).unwrap();
            assert_eq!(environment.outdated_files().next(), is_outdated.then_some(&*path), "{text}");
        }
        fs::remove_file(&path).unwrap();
        assert_eq!(environment.outdated_files().next(), None);
    }

    #[test]
    fn a_file_for_each_release_does_not_pile_up() {
        let (folder, mut environment) = (tempfile::tempdir().unwrap(), Environment::default());
        for release in 0..3 * MAX_FILES {
            environment = name(&environment, &folder.path().join(release.to_string()), &format!("A={release}"));
        }
        assert_eq!((shown(&environment).as_str(), environment.files.len()), ("A=95", MAX_FILES));
    }
}
