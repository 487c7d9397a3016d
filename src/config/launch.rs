//! `--dir`, `--env` and `--env-file`, which `run` and `deploy` share.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use regex_lite::Regex;

use super::flags::Launch;
use crate::process::{SpecChanges, Variable};

/// Linux allows a process little more for all of its variables.
const MAX_FILE_BYTES: u64 = 1024 * 1024;
const QUOTING: &str = r#"put the whole value in single quotes, or in double quotes with \" for each " in it"#;

impl Launch {
    /// No error quotes a value, or text that could be one.
    pub fn changes(self) -> anyhow::Result<SpecChanges> {
        let env_file = self.env_file.as_deref().map(absolute).transpose()?;
        let mut variables = BTreeMap::new();
        if let Some(path) = &self.env_file {
            for (name, value) in read_env_file(path).with_context(|| format!("--env-file {}", path.display()))? {
                variables.insert(name, Variable { value, file: env_file.clone() });
            }
        }
        for pair in &self.env {
            let (name, value) = pair.split_once('=').context("--env: expected NAME=VALUE")?;
            let is_name = !name.trim().is_empty() && !name.trim().contains(char::is_whitespace);
            ensure!(is_name, "--env: expected NAME=VALUE, with a name that is one word");
            variables.insert(name.trim().into(), Variable { value: value.into(), file: None });
        }
        let folder = self.dir.as_deref().map(absolute).transpose()?;
        Ok(SpecChanges { folder, command: self.command, env_file, variables })
    }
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

fn read_env_file(path: &Path) -> anyhow::Result<BTreeMap<String, String>> {
    let mut text = String::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
    parse_env_file(&text)
}

fn parse_env_file(text: &str) -> anyhow::Result<BTreeMap<String, String>> {
    ensure!(!text.contains('\0'), "it holds a NUL byte; save it as UTF-8 text");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // dotenvy would cut the password `pa$sword` to `pa`, so it is shown only the dollars of `${NAME}` and `\$`.
    // A backslash that is itself escaped does not escape the dollar behind it.
    let hide = |piece: &str| piece.replace('$', "\0").replace("\0{", "${").replace("\\\0", "\\$");
    let text = text.split(r"\\").map(hide).collect::<Vec<_>>().join(r"\\");
    let restore = |(name, value): (String, String)| (name, value.replace('\0', "$"));
    let line_at = |offset: usize| text[..offset].matches('\n').count() + 1;
    let explain = |error| match error {
        dotenvy::Error::LineParse(quoted, _) => {
            let line = line_at(text.find(quoted.trim_end()).unwrap_or(0));
            anyhow!("line {line} is not NAME=VALUE; if its value has spaces or quotes, {QUOTING}")
        }
        error => error.into(),
    };
    let pairs = dotenvy::from_read_iter(text.as_bytes()).map(|pair| pair.map(restore));
    let variables = pairs.collect::<Result<_, _>>().map_err(explain)?;
    if let Some(offset) = find_inner_quote(&text)? {
        bail!("line {} has quotes inside its value; {QUOTING}", line_at(offset));
    }
    Ok(variables)
}

/// dotenvy drops the quotes of `K={"a":1}` as a shell does, while Docker and Node keep them. So a value has to be one
/// piece: a comment, a quoted string or a word.
fn find_inner_quote(text: &str) -> anyhow::Result<Option<usize>> {
    let value = r#"\#.* | '[^']*' | "(?:\\[\s\S]|[^"\\])*" | (?:\\.|[^\s'"\\])*"#;
    let assignment = Regex::new(&format!(r"(?mx) ^[^\#=\n]+ =[\ \t]* (?:{value}) (?<rest>\S)?"))?;
    Ok(assignment.captures_iter(text).find_map(|found| Some(found.name("rest")?.start())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "# the database\nA=1\n\nexport B='two $words'\nC=\"x\ny\" # why\n";
        let expected =
            [("A", "1"), ("B", "two $words"), ("C", "x\ny")].map(|(name, value)| (name.into(), value.into()));
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        for text in [clean.into(), windows, clean.replace('\n', "\r"), clean.replace("A=1", " A = 1 ")] {
            assert_eq!(parse_env_file(&text).unwrap(), BTreeMap::from(expected.clone()), "{text:?}");
        }
    }

    #[test]
    fn a_dollar_is_text_unless_it_begins_a_name_in_braces() {
        for (written, value) in [
            ("pa$sword", "pa$sword"),
            ("\"$2b$12$abc\"", "$2b$12$abc"),
            ("5$", "5$"),
            ("a\\$b", "a$b"),
            (r"a\\$b", r"a\$b"),
            (r#""a\\\$b""#, r"a\$b"),
            (r"a\\${FIRST_NAME}", r"a\one"),
            (r"'a\\$b'", r"a\\$b"),
            ("${FIRST_NAME}/x", "one/x"),
            ("'${FIRST_NAME}'", "${FIRST_NAME}"),
        ] {
            assert_eq!(parse_env_file(&format!("FIRST_NAME=one\nB={written}\n")).unwrap()["B"], value);
        }
    }

    #[test]
    fn quotes_that_reach_the_app_or_stand_in_a_comment_are_no_error() {
        for (written, value) in [
            (r#"'{"a":1}'"#, r#"{"a":1}"#),
            (r#"a\"b"#, r#"a"b"#),
            ("1 # it's one\n# B=['old']", "1"),
            ("\"key\nAA==\"", "key\nAA=="),
            (r#""['a']""#, "['a']"),
            (r#""{\"a\":'b'}" # JSON's"#, r#"{"a":'b'}"#),
            ("it\\'s\nB=other", "other"),
            ("prod\nC='x\nB=[\"a\"]\n'", "prod"),
            (" # it's", ""),
        ] {
            assert_eq!(parse_env_file(&format!("B={written}\n")).unwrap()["B"], value);
        }
    }

    #[test]
    fn an_error_names_the_line_and_never_quotes_it() {
        for bad in [
            "KEY=hunter2 hunter2",
            "hunter2 hunter2",
            "KEY='hunter2",
            "KEY=\"hunter2\\q\"",
            r#"KEY={"a":"hunter2"}"#,
            "export KEY=['hunter2']",
            "KEY='['hunter2']'",
            r#"KEY="{"hunter2":1}""#,
            r#"KEY="hunter2","b""#,
            r#"KEY={"a":"hunter2\"y"}"#,
        ] {
            let error = format!("{:#}", parse_env_file(&format!("A=1\n{bad}\n")).unwrap_err());
            assert!(error.starts_with("line 2 ") && !error.contains("hunter2"), "{error}");
        }
    }
}
