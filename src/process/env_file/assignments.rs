//! Splitting an env file into names and values as they are written.

use anyhow::{Context, ensure};

pub struct Assignment<'a> {
    pub name: &'a str,
    pub value: Written<'a>,
}

/// Without its quotes, and with its escapes and references.
pub enum Written<'a> {
    /// The line has only a name, and asks for the shell's value.
    Absent,
    Unquoted(&'a str),
    SingleQuoted(&'a str),
    DoubleQuoted(&'a str),
}

/// Yields each assignment with the number of its first line. An error reads on from "line 3".
pub struct Assignments<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Assignments<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }

    /// `rest` is an end of what is left.
    fn skip_to(&mut self, rest: &'a str) {
        self.line += self.rest[..self.rest.len() - rest.len()].matches('\n').count();
        self.rest = rest;
    }
}

impl<'a> Iterator for Assignments<'a> {
    type Item = (usize, anyhow::Result<Assignment<'a>>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            // Files that were joined have a byte order mark in the middle.
            self.skip_to(self.rest.trim_start_matches(|it: char| it.is_whitespace() || it == '\u{feff}'));
            if !self.rest.starts_with('#') {
                break;
            }
            self.skip_to(split_line(self.rest).1);
        }
        if self.rest.is_empty() {
            return None;
        }
        let line = self.line;
        let parsed = assignment(self.rest);
        self.skip_to(parsed.as_ref().map_or("", |(_, rest)| rest));
        Some((line, parsed.map(|(assignment, _)| assignment)))
    }
}

fn is_blank(character: char) -> bool {
    character.is_whitespace() && character != '\n'
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The next line, if this one has at most a comment left.
fn after_comment(text: &str) -> Option<&str> {
    let (line, rest) = split_line(text.trim_start_matches(is_blank));
    (line.is_empty() || line.starts_with('#')).then_some(rest)
}

fn assignment(text: &str) -> anyhow::Result<(Assignment<'_>, &str)> {
    const SHAPE: &str = "is not NAME=VALUE";
    let is_in_name = |it: char| it.is_alphanumeric() || "_.-[]".contains(it);
    let exported = text.strip_prefix("export").filter(|rest| rest.starts_with(is_blank));
    let text =
        exported.map(|rest| rest.trim_start_matches(is_blank)).filter(|it| it.starts_with(is_in_name)).unwrap_or(text);
    let (name, rest) = text.split_at(text.find(|it| !is_in_name(it)).unwrap_or(text.len()));
    ensure!(!name.is_empty(), SHAPE);

    // Compose takes YAML's colon too. The space tells it from a stray URL.
    let separated = rest.trim_start_matches(is_blank);
    let after_colon = separated.strip_prefix(':').filter(|rest| rest.starts_with(char::is_whitespace));
    let (value, rest) = match separated.strip_prefix('=').or(after_colon) {
        Some(text) => value(text)?,
        None => (Written::Absent, after_comment(rest).context(SHAPE)?),
    };
    Ok((Assignment { name, value }, rest))
}

fn value(text: &str) -> anyhow::Result<(Written<'_>, &str)> {
    let start = text.trim_start_matches(is_blank);
    if let Some(inside) = start.strip_prefix('\'') {
        return quoted(inside, b'\'').map(|(value, rest)| (Written::SingleQuoted(value), rest));
    }
    if let Some(inside) = start.strip_prefix('"') {
        return quoted(inside, b'"').map(|(value, rest)| (Written::DoubleQuoted(value), rest));
    }
    let (line, rest) = split_line(text);
    let comment = line.match_indices('#').map(|(index, _)| index).find(|&index| line[..index].ends_with(is_blank));
    Ok((Written::Unquoted(line[..comment.unwrap_or(line.len())].trim()), rest))
}

/// From after an opening quote, which may be closed on a later line.
fn quoted(text: &str, quote: u8) -> anyhow::Result<(&str, &str)> {
    let mut bytes = text.bytes().enumerate();
    let end = loop {
        match bytes.next().context("opens a quote that is never closed")? {
            (_, b'\\') => drop(bytes.next()),
            (index, byte) if byte == quote => break index,
            _ => {}
        }
    };
    let rest = after_comment(&text[end + 1..]).context(
        "has text after its closing quote; close each quote, and put a backslash before one that belongs to the value",
    )?;
    Ok((&text[..end], rest))
}
