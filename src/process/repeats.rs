//! Holding back output for as long as it only repeats that of the last run, so that a crash loop prints it once. No I/O.

use super::stream::Stream;

/// For each stream. A run that prints more is never taken for a repeat.
const MAX_BYTES: usize = 64 * 1024;

/// What a run has printed, by stream, since two pipes are read in no fixed order. `None` is too much.
type Transcript = Option<[Vec<u8>; 2]>;

#[derive(Default)]
pub struct Repeats {
    current: Transcript,
    /// The last run's, while all of this run's output has been held back.
    expected: Transcript,
}

impl Repeats {
    /// `compare` says whether this run may turn out to repeat the last.
    pub fn begin_run(&mut self, compare: bool) {
        self.expected = self.current.replace(Default::default()).filter(|_| compare);
    }

    /// Gives `show` whatever is to be printed now.
    pub fn push(&mut self, stream: Stream, piece: &[u8], mut show: impl FnMut(Stream, &[u8])) {
        let index = stream as usize;
        let continues = |(expected, current): (&[Vec<u8>; 2], &[Vec<u8>; 2])| {
            expected[index].get(current[index].len()..).is_some_and(|rest| rest.starts_with(piece))
        };
        if !self.expected.as_ref().zip(self.current.as_ref()).is_some_and(continues) {
            self.release(&mut show);
            show(stream, piece);
        }
        self.current.take_if(|current| current[index].len() + piece.len() > MAX_BYTES);
        if let Some(current) = &mut self.current {
            current[index].extend_from_slice(piece);
        }
    }

    pub fn is_repeat(&self) -> bool {
        self.expected.is_some() && self.expected == self.current
    }

    /// Gives `show` what was held back, and holds back no more of this run.
    pub fn release(&mut self, mut show: impl FnMut(Stream, &[u8])) {
        if let Some((_, [out, err])) = self.expected.take().zip(self.current.as_ref()) {
            show(Stream::Stdout, out);
            show(Stream::Stderr, err);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is shown of the second run, and whether it is a repeat.
    fn second_run(first: &[&str], second: &[&str]) -> (String, bool) {
        let (mut repeats, mut shown) = (Repeats::default(), Vec::new());
        for (compare, pieces) in [(false, first), (true, second)] {
            shown.clear();
            repeats.begin_run(compare);
            for piece in pieces {
                repeats.push(Stream::Stderr, piece.as_bytes(), |_, bytes| shown.extend_from_slice(bytes));
            }
        }
        let is_repeat = repeats.is_repeat();
        if !is_repeat {
            repeats.release(|_, bytes| shown.extend_from_slice(bytes));
        }
        (String::from_utf8(shown).unwrap(), is_repeat)
    }

    #[test]
    fn only_an_exact_repeat_goes_unshown() {
        assert_eq!(second_run(&["ab", "c"], &["a", "bc"]), (String::new(), true));
        assert_eq!(second_run(&["abc"], &["a", "bd"]), ("abd".into(), false));
        assert_eq!(second_run(&["abc"], &["ab"]), ("ab".into(), false));
        assert_eq!(second_run(&["abc"], &["abc", "d"]), ("abcd".into(), false));
        let flood = "x".repeat(MAX_BYTES + 1);
        assert_eq!(second_run(&[&flood], &[&flood]), (flood, false));
    }
}
