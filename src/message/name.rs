//! A header's name: matching it whatever its case, and spelling it for the next hop.

/// Looking each byte of a name up costs half of what computing its case does.
static UPPER_CASE: [u8; 256] = case_table(true);
static LOWER_CASE: [u8; 256] = case_table(false);

const fn case_table(is_upper: bool) -> [u8; 256] {
    let mut table = [0; 256];
    let mut index = 0;
    while index < table.len() {
        table[index] = if is_upper { (index as u8).to_ascii_uppercase() } else { (index as u8).to_ascii_lowercase() };
        index += 1;
    }
    table
}

/// A header that anteroom knows, spelled as it writes it.
#[derive(Clone, Copy)]
pub struct Name {
    text: &'static str,
    pub(super) key: Key,
}

impl Name {
    pub const fn new(text: &'static str) -> Self {
        Self { text, key: Key::of(text.as_bytes()) }
    }

    pub fn as_str(self) -> &'static str {
        self.text
    }

    /// For a valid name, in which only letters can differ from ours by the bit of their case alone.
    pub fn is(self, name: &[u8]) -> bool {
        const CASE: u64 = u64::from_ne_bytes([0x20; 8]);
        let ours = self.text.as_bytes();
        let is_alike = |(a, b): (&[u8; 8], &[u8; 8])| u64::from_ne_bytes(*a) | CASE == u64::from_ne_bytes(*b) | CASE;
        match name.last_chunk().zip(ours.last_chunk()) {
            _ if name.len() != ours.len() => false,
            Some(ends) => is_alike(ends) && name.as_chunks().0.iter().zip(ours.as_chunks().0).all(is_alike),
            None => name.iter().zip(ours).all(|(a, b)| a | 0x20 == b | 0x20),
        }
    }
}

/// A cheap hash of a name, whatever its case. Most lookups are for a header that is not there, and end at this.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(u8);

impl Key {
    pub const fn of(name: &[u8]) -> Self {
        let (first, last) = match *name {
            [] => (0, 0),
            [only] => (only, only),
            [first, .., last] => (first, last),
        };
        Self(((name.len() * 11 + (first | 0x20) as usize * 5 + (last | 0x20) as usize) % 128) as u8)
    }

    pub const fn bit(self) -> u128 {
        1 << self.0
    }

    pub const fn bits(names: &[Name]) -> u128 {
        match names {
            [] => 0,
            [first, rest @ ..] => first.key.bit() | Self::bits(rest),
        }
    }
}

/// How HTTP/1 header names are spelled on the next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderCase {
    AsReceived,
    /// `Content-Type`, as Go writes them.
    Title,
}

pub(super) fn title_case(name: &mut [u8]) {
    let mut table = &UPPER_CASE;
    for byte in name {
        let found = *byte;
        *byte = table[usize::from(found)];
        table = if found == b'-' { &UPPER_CASE } else { &LOWER_CASE };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_in_any_case_and_nothing_else_does() {
        for text in ["Te", "Referer1", "Content-Length", "Proxy-Authorization"] {
            assert!(
                Name::new(text).is(text.to_ascii_uppercase().as_bytes()) && !Name::new(text).is(&text.as_bytes()[1..])
            );
            for (index, byte) in (0..text.len()).flat_map(|index| (b'!'..=b'~').map(move |byte| (index, byte))) {
                let mut other = text.as_bytes().to_vec();
                other[index] = byte;
                assert_eq!(Name::new(text).is(&other), other.eq_ignore_ascii_case(text.as_bytes()));
            }
        }
    }
}
