//! Keeping the leniency towards an app's sloppy lines away from framing.
//!
//! httparse drops or folds a line of a response head that is not a valid header, and does not say so. If that line was
//! meant as the length or the transfer coding, the body would be read wrongly and passed on as if it were right.

const FRAMING_HEADERS: [&[u8]; 2] = [b"content-length", b"transfer-encoding"];

pub fn hides_framing(head: &[u8]) -> bool {
    head.split_inclusive(|&byte| byte == b'\n').skip(1).any(|line| is_malformed_framing(line) || swallows_framing(line))
}

fn is_malformed_framing(line: &[u8]) -> bool {
    let text = &line[line.iter().take_while(|byte| !byte.is_ascii_graphic()).count()..];
    FRAMING_HEADERS.iter().any(|name| match text.split_at_checked(name.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(name) => {
            let is_another_name = rest.first().is_some_and(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            let is_valid = |byte: &u8| !byte.is_ascii_control() || matches!(byte, b'\t' | b'\r' | b'\n');
            let after_spaces = rest.iter().find(|byte| !matches!(byte, b' ' | b'\t'));
            let is_regular = text.len() == line.len() && after_spaces == Some(&b':') && rest.iter().all(is_valid);
            !is_another_name && !is_regular
        }
        _ => false,
    })
}

/// A stray text with no line end takes the next header into its own line, which is then dropped.
fn swallows_framing(line: &[u8]) -> bool {
    let name = line.split(|&byte| byte == b':').next().unwrap_or_default().trim_ascii_end();
    let has = |framing: &&[u8]| {
        let mut places = line.windows(framing.len() + 1);
        places.any(|it| it.strip_suffix(b":").is_some_and(|it| it.eq_ignore_ascii_case(framing)))
    };
    name.contains(&b' ') && FRAMING_HEADERS.iter().any(has)
}
