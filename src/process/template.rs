//! Text with places for a replica's port, which is known only when that replica starts.

use serde::{Deserialize, Serialize};

/// The longest that a port is when written.
const PORT_BYTES: usize = 5;

/// A template has no `Debug`, since variables hold secrets.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    /// Each of these is followed by the port.
    before_ports: Vec<String>,
    end: String,
}

impl From<&str> for Template {
    fn from(text: &str) -> Self {
        Self { before_ports: Vec::new(), end: text.into() }
    }
}

impl Template {
    pub fn port() -> Self {
        Self { before_ports: vec![String::new()], end: String::new() }
    }

    /// The text before, between and after its ports.
    pub fn pieces(&self) -> Vec<String> {
        self.before_ports.iter().chain([&self.end]).cloned().collect()
    }

    pub fn from_pieces(mut pieces: Vec<String>) -> Self {
        Self { end: pieces.pop().unwrap_or_default(), before_ports: pieces }
    }

    /// In an argument: `$PORT`, Kubernetes' `$(PORT)`, `${PORT}`, and the shell's forms such as `${PORT:-8080}`.
    pub(super) fn from_argument(word: &str) -> Self {
        Self::with_ports(word, |text| after_braced_port(text).or_else(|| after_bare_port(text)))
    }

    /// In a value, where a dollar without braces is text.
    pub fn from_value(value: &str) -> Self {
        Self::with_ports(value, after_braced_port)
    }

    /// `after_port` gets what follows a dollar, and returns what is left of it if it begins with the port's name.
    fn with_ports(mut text: &str, after_port: impl Fn(&str) -> Option<&str>) -> Self {
        let mut template = Self::default();
        while let Some((before, after)) = text.split_once('$') {
            template.push_text(before);
            let rest = after_port(after);
            template.push(&if rest.is_some() { Self::port() } else { "$".into() });
            text = rest.unwrap_or(after);
        }
        template.push_text(text);
        template
    }

    pub fn push_text(&mut self, text: &str) {
        self.end.push_str(text);
    }

    pub fn push(&mut self, other: &Self) {
        for text in &other.before_ports {
            self.before_ports.push(std::mem::take(&mut self.end) + text);
        }
        self.push_text(&other.end);
    }

    /// With the longest port.
    pub fn len(&self) -> usize {
        self.before_ports.iter().map(|text| text.len() + PORT_BYTES).sum::<usize>() + self.end.len()
    }

    pub fn is_empty(&self) -> bool {
        self.before_ports.is_empty() && self.end.is_empty()
    }

    pub fn fill(&self, port: u16) -> String {
        self.before_ports.iter().map(|text| format!("{text}{port}")).collect::<String>() + &self.end
    }
}

fn after_bare_port(text: &str) -> Option<&str> {
    let continues_name = |character: char| character.is_ascii_alphanumeric() || character == '_';
    text.strip_prefix("PORT").filter(|rest| !rest.starts_with(continues_name)).or(text.strip_prefix("(PORT)"))
}

/// The port is always set, so a default or an error for its absence is passed over.
fn after_braced_port(text: &str) -> Option<&str> {
    let (inside, rest) = split_braces(text)?;
    let modifier = inside.strip_prefix("PORT")?;
    (modifier.is_empty() || modifier.trim_start_matches(':').starts_with(['-', '=', '?'])).then_some(rest)
}

/// What stands in the braces that begin the text, and what follows them. Braces may nest.
pub fn split_braces(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('{')?;
    let mut depth = 0_usize;
    for (index, byte) in text.bytes().enumerate() {
        match byte {
            b'{' => depth += 1,
            b'}' if depth == 0 => return Some((&text[..index], &text[index + 1..])),
            b'}' => depth -= 1,
            _ => {}
        }
    }
    None
}
