//! Env files, by Docker Compose's rules. No I/O.
//!
//! Two rules differ. A dollar without braces is text, so that a password needs no quotes. And an earlier line wins over
//! the shell's variable, as it does for the app. No message quotes a value, or text that could be one.

mod assignments;
mod expansion;

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};

use self::{assignments::Assignments, expansion::Scope};
use super::Template;

/// For the file, and again for its values once they are expanded. Linux allows a process little more for its variables.
pub const MAX_BYTES: usize = 1024 * 1024;

#[derive(Default)]
pub struct Parsed {
    pub variables: BTreeMap<String, Template>,
    pub warnings: Vec<String>,
}

/// `${NAME}` is looked up in `overrides`, then in the earlier lines, and then in `shell`.
pub fn parse(
    text: &str,
    overrides: &BTreeMap<String, Template>,
    shell: &dyn Fn(&str) -> Option<String>,
) -> anyhow::Result<Parsed> {
    ensure!(!text.contains('\0'), "it holds a NUL byte; save it as UTF-8 text");
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut file = Parsed::default();
    let mut room = MAX_BYTES;
    for (line, assignment) in Assignments::new(&text) {
        let at_line = |fault: anyhow::Error| anyhow!("line {line} {fault}");
        let assignment = assignment.map_err(at_line)?;
        let mut scope = Scope { overrides, earlier: &file.variables, shell, room, warnings: Vec::new() };
        let value = scope.evaluate(&assignment).map_err(at_line)?;
        file.warnings.extend(scope.warnings.iter().map(|warning| format!("line {line} {warning}")));
        if let Some(value) = value {
            room = room.saturating_sub(value.len());
            file.variables.insert(assignment.name.into(), value);
        }
    }
    Ok(file)
}

#[cfg(test)]
mod tests;
