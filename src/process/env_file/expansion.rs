//! Turning a value as it is written into the one that the app gets: escapes, and references such as `${NAME:-default}`.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};

use super::assignments::{Assignment, Written};
use crate::process::{Template, split_braces};

/// Of references within defaults.
const MAX_DEPTH: usize = 32;
const MALFORMED: &str = "has a ${ that is not ${NAME} or the like; put the value in single quotes to keep it as text";

/// What stands for what. The first that fits is taken.
type Escapes = &'static [(&'static str, &'static str)];

const UNQUOTED: Escapes = &[("$${", "${"), (r"\$", "$")];
const DOUBLE_QUOTED: Escapes =
    &[("$${", "${"), (r"\$", "$"), (r"\\", r"\"), ("\\\"", "\""), (r"\n", "\n"), (r"\r", "\r"), (r"\t", "\t")];

/// What one line can refer to. Its errors and warnings read on from "line 3".
pub struct Scope<'a> {
    pub overrides: &'a BTreeMap<String, Template>,
    pub earlier: &'a BTreeMap<String, Template>,
    pub shell: &'a dyn Fn(&str) -> Option<String>,
    /// The bytes that references may still bring in. Lines that each double the one before would take all memory.
    pub room: usize,
    pub warnings: Vec<String>,
}

impl Scope<'_> {
    pub fn evaluate(&mut self, Assignment { name, value }: &Assignment<'_>) -> anyhow::Result<Option<Template>> {
        Ok(Some(match *value {
            Written::Unquoted(text) => self.expand(text, UNQUOTED, 0)?,
            Written::DoubleQuoted(text) => self.expand(text, DOUBLE_QUOTED, 0)?,
            Written::SingleQuoted(text) => text.replace(r"\'", "'").as_str().into(),
            Written::Absent => {
                let inherited = self.look_up(name)?;
                if inherited.is_none() {
                    self.warnings.push("has no =, and names no variable of the shell, so it sets nothing".into());
                }
                return Ok(inherited);
            }
        }))
    }

    fn look_up(&mut self, name: &str) -> anyhow::Result<Option<Template>> {
        let value = match self.overrides.get(name).or(self.earlier.get(name)) {
            // anteroom sets it for each replica, whatever else does.
            _ if name == "PORT" => Some(Template::port()),
            Some(value) => Some(value.clone()),
            None => (self.shell)(name).map(|value| value.as_str().into()),
        };
        let bytes = value.as_ref().map_or(0, Template::len);
        self.room = self.room.checked_sub(bytes).context("makes the values larger than 1 MiB in all")?;
        Ok(value)
    }

    fn expand(&mut self, mut text: &str, escapes: Escapes, depth: usize) -> anyhow::Result<Template> {
        ensure!(depth <= MAX_DEPTH, "has references nested more than {MAX_DEPTH} deep");
        let mut value = Template::default();
        while let Some(index) = text.find(['$', '\\']) {
            let (plain, special) = text.split_at(index);
            let (sign, after_sign) = special.split_at(1);
            value.push_text(plain);
            if let Some((written, meant)) = escapes.iter().find(|(written, _)| special.starts_with(written)) {
                value.push_text(meant);
                text = &special[written.len()..];
            } else if special.starts_with("${") {
                let reference;
                (reference, text) = split_braces(after_sign).context(MALFORMED)?;
                value.push(&self.substitute(reference, escapes, depth)?);
            } else {
                if sign == "$" {
                    self.warn_of_missing_braces(split_name(after_sign).0);
                }
                value.push_text(sign);
                text = after_sign;
            }
        }
        value.push_text(text);
        Ok(value)
    }

    /// `reference` is what stands in the braces.
    fn substitute(&mut self, reference: &str, escapes: Escapes, depth: usize) -> anyhow::Result<Template> {
        let (name, modifier) = split_name(reference);
        ensure!(!name.is_empty(), MALFORMED);
        let value = self.look_up(name)?;
        if modifier.is_empty() {
            if value.is_none() {
                self.warnings.push(format!("uses {name}, which is not set, so it counts as empty"));
            }
            return Ok(value.unwrap_or_default());
        }
        // With a colon, an empty variable counts as not set.
        let (value, modifier) = match modifier.strip_prefix(':') {
            Some(modifier) => (value.filter(|value| !value.is_empty()), modifier),
            None => (value, modifier),
        };
        match (modifier.split_at_checked(1).context(MALFORMED)?, value) {
            (("-" | "?", _), Some(value)) => Ok(value),
            (("-", word), None) | (("+", word), Some(_)) => self.expand(word, escapes, depth + 1),
            (("+", _), None) => Ok(Template::default()),
            (("?", ""), None) => bail!("needs a value for {name}"),
            (("?", advice), None) => bail!("needs a value for {name}: {advice}"),
            _ => bail!(MALFORMED),
        }
    }

    /// Only for a name that is surely meant as one, since the text may be a password.
    fn warn_of_missing_braces(&mut self, name: &str) {
        if name == "PORT" || self.earlier.contains_key(name) {
            self.warnings.push(format!("keeps ${name} as text; write ${{{name}}} for its value"));
        }
    }
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(text.len()))
}
