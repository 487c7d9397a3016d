//! Templates whose every action is `{{.Field}}` or `{{js .Field}}`.

use std::{fmt::Write, sync::LazyLock};

use gtmpl_ng::Value;

use super::{
    engine,
    fields::{self, Arrival, Ending, Field},
};
use crate::knative::Identity;

/// For the fields of a usual line.
const ROOM: usize = 384;

pub struct Plain {
    pieces: Vec<Piece>,
    text_bytes: usize,
}

enum Piece {
    Text(String),
    Raw(Field),
    Escaped(Field),
    Response(Number),
}

#[derive(Clone, Copy)]
enum Number {
    Code,
    Size,
    Latency,
}

/// A line with all but the response's numbers, which have their places noted.
pub struct Begun {
    line: String,
    gaps: Vec<(usize, Number)>,
}

impl Plain {
    pub fn parse(source: &str, identity: &Identity) -> Option<Self> {
        let mut parts = source.split("{{");
        let mut pieces = vec![Piece::Text(parts.next()?.into())];
        for part in parts {
            let (action, text) = part.split_once("}}")?;
            pieces.extend([Piece::parse(action, identity)?, Piece::Text(text.into())]);
        }
        Some(Self { pieces, text_bytes: source.len() })
    }

    pub fn begin(&self, arrival: &Arrival<'_>) -> Begun {
        let mut line = String::with_capacity(self.text_bytes + ROOM);
        let mut gaps = Vec::new();
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => line.push_str(text),
                Piece::Raw(field) => line.push_str(&field(arrival)),
                Piece::Escaped(field) => push_escaped(&mut line, &field(arrival)),
                Piece::Response(number) => gaps.push((line.len(), *number)),
            }
        }
        Begun { line, gaps }
    }
}

impl Piece {
    fn parse(action: &str, identity: &Identity) -> Option<Self> {
        let (path, is_escaped) = match action.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [path] => (path, false),
            ["js", path] => (path, true),
            _ => return None,
        };
        let find = |table: &[(&str, Field)], name: &str| Some(table.iter().find(|(known, _)| *known == name)?.1);
        let field: Field = match path.split('.').collect::<Vec<_>>()[..] {
            ["", "TraceID"] => fields::trace_id,
            ["", "Request", "URL"] => fields::target,
            ["", "Request", "URL", name] => find(&fields::URL, name)?,
            ["", "Request", "ContentLength"] => {
                |it| itoa::Buffer::new().format(fields::content_length(it)).to_owned().into()
            }
            ["", "Request", name] => find(&fields::REQUEST, name)?,
            ["", "Response", "Code"] => return Some(Self::Response(Number::Code)),
            ["", "Response", "Size"] => return Some(Self::Response(Number::Size)),
            ["", "Response", "Latency"] => return Some(Self::Response(Number::Latency)),
            ["", "Revision", name] => {
                let (_, value) = fields::revision(identity).into_iter().find(|(known, _)| *known == name)?;
                return Some(Self::Text(if is_escaped { engine::escape(value) } else { value.into() }));
            }
            _ => return None,
        };
        Some(if is_escaped { Self::Escaped(field) } else { Self::Raw(field) })
    }
}

impl Begun {
    pub fn footprint(&self) -> usize {
        self.line.capacity()
    }

    pub fn finish(self, ending: &Ending) -> String {
        let mut line = String::with_capacity(self.line.len() + ROOM);
        let mut copied = 0;
        for (gap, number) in self.gaps {
            line.push_str(&self.line[std::mem::replace(&mut copied, gap)..gap]);
            match number {
                Number::Code => line.push_str(itoa::Buffer::new().format(ending.code)),
                Number::Size => line.push_str(itoa::Buffer::new().format(ending.size)),
                Number::Latency => write!(line, "{}", Value::from(ending.latency)).expect("a string takes every write"),
            }
        }
        line + &self.line[copied..]
    }
}

/// The engine's own escapes, looked up for ASCII.
fn push_escaped(line: &mut String, mut text: &str) {
    static ESCAPES: LazyLock<[String; 128]> =
        LazyLock::new(|| std::array::from_fn(|byte| engine::escape(&char::from(byte as u8).to_string())));
    static IS_PLAIN: LazyLock<[bool; 256]> =
        LazyLock::new(|| std::array::from_fn(|byte| ESCAPES.get(byte).is_some_and(|escape| escape.len() == 1)));
    let is_plain = &*IS_PLAIN;
    while let Some(index) = text.bytes().position(|byte| !is_plain[usize::from(byte)]) {
        let Some(escape) = ESCAPES.get(usize::from(text.as_bytes()[index])) else {
            return line.push_str(&engine::escape(text));
        };
        line.push_str(&text[..index]);
        line.push_str(escape);
        text = &text[index + 1..];
    }
    line.push_str(text);
}
