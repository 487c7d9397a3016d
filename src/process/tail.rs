//! The end of a process's output, in bounded memory.

use super::ring::Ring;

const MAX_LINES: usize = 80;
const MAX_BYTES: usize = 16 * 1024;
/// More than is shown, since colour codes are removed afterwards.
const KEPT_BYTES: usize = 4 * MAX_BYTES;

#[derive(Default)]
pub struct Tail(Ring<KEPT_BYTES>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.push(bytes);
    }

    /// The last lines as plain text.
    pub fn text(&mut self) -> String {
        let raw = String::from_utf8_lossy(self.0.bytes());
        let mut lines: Vec<String> = raw.lines().map(last_state).collect();
        // Clearing a screen leaves a screenful of empty lines.
        lines.dedup_by(|line, previous| line.is_empty() && previous.is_empty());
        lines.pop_if(|line| line.is_empty());
        let text = lines[lines.len().saturating_sub(MAX_LINES)..].join("\n");
        text[text.ceil_char_boundary(text.len().saturating_sub(MAX_BYTES))..].trim_start_matches('\n').to_owned()
    }
}

/// A progress bar or a spinner redraws its line, and only its last state was ever meant to be seen.
fn last_state(line: &str) -> String {
    let redrawn = line.trim_end().rsplit('\r').next().and_then(|rest| rest.rsplit("\x1b[1G").next());
    anstream::adapter::strip_str(redrawn.unwrap_or_default()).to_string().trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(bytes: &[u8]) -> String {
        let mut tail = Tail::default();
        for piece in bytes.chunks(1000) {
            tail.push(piece);
        }
        assert!(tail.0.bytes().len() <= KEPT_BYTES);
        tail.text()
    }

    #[test]
    fn it_keeps_the_last_80_lines_or_16_kib() {
        let lines: Vec<String> = (0..100_000).map(|number| number.to_string()).collect();
        assert_eq!(text(lines.join("\n").as_bytes()), lines[99_920..].join("\n"));
        assert_eq!(text("€".repeat(100_000).as_bytes()), "€".repeat(MAX_BYTES / 3));
    }

    #[test]
    fn spinners_and_cleared_screens_leave_nothing_behind() {
        assert_eq!(text(b"a\n\n\n\n\x1b[0J\n|\x1b[1G\x1b[0Kb\n\n/\x1b[1G\x1b[0K"), "a\n\nb");
    }

    #[test]
    fn terminal_output_becomes_plain_text() {
        assert_eq!(
            text(b"\x1b[2J\x1b[31mred\x1b[0m\r\n\tat x\r\n10%\r100%\r\nbad \xff\n"),
            "red\n\tat x\n100%\nbad \u{fffd}"
        );
    }
}
