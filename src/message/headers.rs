//! Headers as their bytes and an index.
//!
//! Every entry of the index points at one well-formed line, `Name: value` and CRLF. An edit drops an entry or appends a
//! line, so nothing moves, and writing the headers copies only lines of that form.

use std::{collections::HashSet, fmt, ops::Range, time::SystemTime};

use super::{
    HeaderCase, Name,
    name::{Key, title_case},
    names::{CONNECTION, CONTENT_LENGTH, DATE, HOP_BY_HOP, HOST, NEVER_IN_TRAILERS},
};

const SEPARATOR: &[u8] = b": ";
const LINE_END: &[u8] = b"\r\n";
/// For the few lines that anteroom adds, so that they need no second allocation.
const SPARE_BYTES: usize = 192;
const SPARE_FIELDS: usize = 4;

/// The offsets fit, since a head is bounded far below their range.
#[derive(Clone, Copy)]
struct Field {
    start: u32,
    colon: u32,
    end: u32,
    key: Key,
}

impl Field {
    fn name(self) -> Range<usize> {
        self.start as usize..self.colon as usize
    }

    fn value(self) -> Range<usize> {
        self.colon as usize + SEPARATOR.len()..self.end as usize - LINE_END.len()
    }

    #[inline]
    fn is(&self, name: Name, bytes: &[u8]) -> bool {
        self.key == name.key && self.is_spelled(name, bytes)
    }

    #[inline(never)]
    fn is_spelled(&self, name: Name, bytes: &[u8]) -> bool {
        name.is(&bytes[self.name()])
    }
}

#[derive(Clone, Default)]
pub struct Headers {
    /// The bytes may hold more than the lines, such as the start of the head that they came in.
    bytes: Vec<u8>,
    fields: Vec<Field>,
    /// A bit for each key that an entry has, or has had.
    keys: u128,
}

impl Headers {
    pub(super) fn with_capacity(bytes: usize, fields: usize) -> Self {
        let bytes = Vec::with_capacity(bytes + fields * (SEPARATOR.len() + LINE_END.len()) + SPARE_BYTES);
        Self { bytes, fields: Vec::with_capacity(fields + SPARE_FIELDS), keys: 0 }
    }

    /// Indexes what httparse has found in `head`. A line with odd spaces, a fold or a bare line feed is written anew.
    pub fn parsed(head: &[u8], found: &[httparse::Header<'_>], may_fold: bool) -> Self {
        let mut headers = Self::with_capacity(head.len(), found.len());
        headers.bytes.extend_from_slice(head);
        let offset = |part: &[u8]| part.as_ptr().addr().wrapping_sub(head.as_ptr().addr());
        for &httparse::Header { name, value } in found {
            let field = Self::field(offset(name.as_bytes()), name.as_bytes(), value);
            let Range { start, end } = field.value();
            let is_regular = offset(value) == start && head[start - 1] == b' ' && head.get(end) == Some(&b'\r');
            let field = if is_regular && !may_fold { field } else { headers.write_tidied(name.as_bytes(), value) };
            headers.push(field);
        }
        headers
    }

    pub fn len(&self) -> usize {
        self.fields.len()
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// What the headers take in memory.
    pub fn footprint(&self) -> usize {
        self.bytes.capacity() + self.fields.capacity() * size_of::<Field>()
    }

    /// Each name with its value, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.fields.iter().map(|field| (&self.bytes[field.name()], &self.bytes[field.value()]))
    }

    #[inline]
    pub fn all(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        let fields = if self.may_have(name) { &self.fields[..] } else { &[] };
        fields.iter().filter(move |field| field.is(name, &self.bytes)).map(|field| &self.bytes[field.value()])
    }

    /// The first value.
    #[inline]
    pub fn get(&self, name: Name) -> Option<&[u8]> {
        self.position(name).map(|index| &self.bytes[self.fields[index].value()])
    }

    #[inline]
    pub fn contains(&self, name: Name) -> bool {
        self.position(name).is_some()
    }

    /// The elements of a comma-separated list, across all of a header's lines.
    #[inline]
    pub fn items(&self, name: Name) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.all(name).flat_map(list_items)
    }

    #[inline]
    pub fn lists(&self, name: Name, item: &str) -> bool {
        self.may_have(name) && self.items(name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
    }

    #[inline]
    pub fn remove(&mut self, name: Name) {
        if self.may_have(name) {
            self.remove_present(name);
        }
    }

    #[inline]
    fn remove_each(&mut self, names: &[Name], keys: u128) {
        if self.keys & keys != 0 {
            let bytes = &self.bytes;
            let is_listed = |field: &Field| field.key.bit() & keys != 0;
            self.fields.retain(|field| !(is_listed(field) && names.iter().any(|&name| field.is(name, bytes))));
        }
    }

    fn remove_present(&mut self, name: Name) {
        while let Some(index) = self.search(name) {
            self.fields.remove(index);
        }
    }

    /// Keeps the headers whose name passes.
    pub fn retain(&mut self, mut keeps: impl FnMut(&[u8]) -> bool) {
        self.fields.retain(|field| keeps(&self.bytes[field.name()]));
    }

    /// Makes this the header's only value. One that was there keeps its place.
    pub fn set(&mut self, name: Name, value: &[u8]) {
        let field = self.write_text_line(name, value);
        self.replace(name, field);
    }

    /// Makes one line of the header's lines and one more value.
    pub fn join(&mut self, name: Name, separator: &[u8], more: Option<&str>) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(name.as_str().as_bytes());
        let colon = self.bytes.len();
        let mut before = SEPARATOR;
        for field in &self.fields {
            if field.is(name, &self.bytes) {
                self.bytes.extend_from_slice(std::mem::replace(&mut before, separator));
                self.bytes.extend_from_within(field.value());
            }
        }
        if let Some(more) = more {
            self.bytes.extend_from_slice(before);
            self.bytes.extend(more.bytes().map(as_text));
        }
        if self.bytes.len() > colon {
            self.bytes.extend_from_slice(LINE_END);
            self.replace(
                name,
                Field { start: start as u32, colon: colon as u32, end: self.bytes.len() as u32, key: name.key },
            );
        }
    }

    pub fn append(&mut self, name: Name, value: &[u8]) {
        let field = self.write_text_line(name, value);
        self.push(field);
    }

    /// Says the body's length, or takes back what was said of it.
    pub fn set_length(&mut self, length: Option<u64>) {
        match length {
            Some(length) => self.set(CONTENT_LENGTH, itoa::Buffer::new().format(length).as_bytes()),
            None => self.remove(CONTENT_LENGTH),
        }
    }

    /// RFC 9110, section 6.6.1: whoever passes on a response without a date adds one.
    pub fn add_date(&mut self) {
        if !self.contains(DATE) {
            self.append(DATE, httpdate::fmt_http_date(SystemTime::now()).as_bytes());
        }
    }

    pub fn strip_hop_by_hop(&mut self) {
        if !self
            .all(CONNECTION)
            .all(|line| line.eq_ignore_ascii_case(b"keep-alive") || line.eq_ignore_ascii_case(b"close"))
        {
            self.strip_named_in_connection();
        }
        self.remove_each(&HOP_BY_HOP, const { Key::bits(&HOP_BY_HOP) });
    }

    #[cold]
    fn strip_named_in_connection(&mut self) {
        let names: HashSet<_> = self.iter().map(|(name, _)| name.to_ascii_lowercase()).collect();
        let listed = self.items(CONNECTION).map(<[u8]>::to_ascii_lowercase);
        let named: HashSet<_> = listed.filter(|name| names.contains(name)).collect();
        // Without `Host` the next hop could not read the message.
        self.retain(|name| HOST.is(name) || !named.contains(&name.to_ascii_lowercase()));
    }

    /// Leaves only what may follow a body.
    pub fn into_trailers(mut self) -> Self {
        self.remove_each(&HOP_BY_HOP, const { Key::bits(&HOP_BY_HOP) });
        self.remove_each(&NEVER_IN_TRAILERS, const { Key::bits(&NEVER_IN_TRAILERS) });
        self
    }

    pub fn respell(&mut self, case: HeaderCase) {
        if case == HeaderCase::AsReceived {
            return;
        }
        for field in &self.fields {
            title_case(&mut self.bytes[field.name()]);
        }
    }

    /// The lines and the empty one after them. Lines that lie side by side are copied together.
    pub fn write_to(&self, output: &mut Vec<u8>) {
        let mut run = 0..0;
        for field in &self.fields {
            if field.start as usize != run.end {
                output.extend_from_slice(&self.bytes[run]);
                run = field.start as usize..0;
            }
            run.end = field.end as usize;
        }
        output.extend_from_slice(&self.bytes[run]);
        output.extend_from_slice(LINE_END);
    }

    /// Keeps text that is no header, such as a target, in the same allocation.
    pub(super) fn store(&mut self, text: &[u8]) -> Range<usize> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(text);
        start..self.bytes.len()
    }

    pub(super) fn stored(&self, range: &Range<usize>) -> &[u8] {
        &self.bytes[range.clone()]
    }

    /// For a name and a value that a parser has checked.
    pub(super) fn append_checked(&mut self, name: &[u8], value: &[u8]) {
        let field = self.write_line(name, value);
        self.push(field);
    }

    #[inline]
    fn may_have(&self, name: Name) -> bool {
        self.keys & name.key.bit() != 0
    }

    #[inline]
    fn position(&self, name: Name) -> Option<usize> {
        if self.may_have(name) { self.search(name) } else { None }
    }

    fn search(&self, name: Name) -> Option<usize> {
        self.fields.iter().position(|field| field.is(name, &self.bytes))
    }

    fn replace(&mut self, name: Name, field: Field) {
        let Some(first) = self.position(name) else { return self.push(field) };
        self.fields[first] = field;
        while let Some(later) = self.fields[first + 1..].iter().position(|field| field.is(name, &self.bytes)) {
            self.fields.remove(first + 1 + later);
        }
    }

    fn push(&mut self, field: Field) {
        self.keys |= field.key.bit();
        self.fields.push(field);
    }

    fn field(start: usize, name: &[u8], value: &[u8]) -> Field {
        let colon = start + name.len();
        let end = colon + SEPARATOR.len() + value.len() + LINE_END.len();
        Field { start: start as u32, colon: colon as u32, end: end as u32, key: Key::of(name) }
    }

    fn write_line(&mut self, name: &[u8], value: &[u8]) -> Field {
        let field = Self::field(self.bytes.len(), name, value);
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(SEPARATOR);
        self.bytes.extend_from_slice(value);
        self.bytes.extend_from_slice(LINE_END);
        field
    }

    #[cold]
    fn write_tidied(&mut self, name: &[u8], value: &[u8]) -> Field {
        let lines: Vec<_> = value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).collect();
        self.write_line(name, lines.join(&b' ').trim_ascii())
    }

    /// Wherever the value came from, it cannot end its line.
    fn write_text_line(&mut self, name: Name, value: &[u8]) -> Field {
        let field = self.write_line(name.as_str().as_bytes(), value);
        for byte in &mut self.bytes[field.value()] {
            *byte = as_text(*byte);
        }
        field
    }
}

fn as_text(byte: u8) -> u8 {
    if byte.is_ascii_control() && byte != b'\t' { b' ' } else { byte }
}

/// The elements of one comma-separated line.
pub fn list_items(line: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    line.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

impl<V: AsRef<[u8]>> FromIterator<(Name, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (Name, V)>>(lines: I) -> Self {
        let mut headers = Self::default();
        for (name, value) in lines {
            headers.append(name, value.as_ref());
        }
        headers
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.iter().map(|(name, value)| format!("{}: {}", name.escape_ascii(), value.escape_ascii()));
        f.debug_list().entries(lines).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const X: Name = Name::new("X");

    fn parsed(text: &str) -> Headers {
        let mut found = [httparse::EMPTY_HEADER; 16];
        Headers::parsed(
            text.as_bytes(),
            httparse::parse_headers(text.as_bytes(), &mut found).unwrap().unwrap().1,
            false,
        )
    }

    fn written(headers: &Headers) -> String {
        let mut output = Vec::new();
        headers.write_to(&mut output);
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn every_line_goes_out_in_one_form() {
        let headers = parsed("a:1\r\nb: 2\r\nc:\t 3 \r\nd: 4\ne:\r\nf: \r\ng: 5\r\n\n");
        assert_eq!(written(&headers), "a: 1\r\nb: 2\r\nc: 3\r\nd: 4\r\ne: \r\nf: \r\ng: 5\r\n\r\n");
    }

    #[test]
    fn a_value_that_is_set_keeps_the_first_place_and_cannot_start_a_line() {
        let mut headers = parsed("x: 1\r\nY: 2\r\nX: 3\r\n\r\n");
        assert_eq!(headers.all(X).collect::<Vec<_>>(), [b"1", b"3"]);
        headers.set(X, b"a\r\nZ: \0");
        assert_eq!(written(&headers), "X: a  Z:  \r\nY: 2\r\n\r\n");
        headers.remove(X);
        assert_eq!((headers.get(X), headers.len()), (None, 1));
    }

    #[test]
    fn what_connection_names_is_stripped_but_for_the_host() {
        let mut headers =
            parsed("connection: x,HOST\r\nConnection: close\r\nX: 1\r\nhost: h\r\nTE: a\r\nx-k_9a: 1\r\n\r\n");
        headers.strip_hop_by_hop();
        headers.respell(HeaderCase::Title);
        assert_eq!(written(&headers), "Host: h\r\nX-K_9a: 1\r\n\r\n");
    }
}
