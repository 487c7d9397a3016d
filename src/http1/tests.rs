use http::{Method, Version};
use proptest::{prelude::*, sample::select};

use super::{oracle::*, *};
use crate::message::{HeaderCase, MAX_HEAD_BYTES, RequestHead};

const SPLITS: [&[usize]; 3] = [&[], &[1], &[7, 2]];
const NEXT: &str = "GET /next HTTP/1.1\r\n\r\n";

/// The body of each message that is read to its end.
fn bodies(relay: impl Fn(&[usize]) -> Relayed) -> Vec<String> {
    let [whole, others @ ..] = SPLITS.map(|sizes| relay(sizes).messages);
    assert!(others.iter().all(|messages| *messages == whole));
    whole.into_iter().map(|message| String::from_utf8(message.body).unwrap()).collect()
}

fn parse(head: &[u8]) -> Result<Box<ParsedRequest>, Error> {
    match RequestParser::default().read(&mut &*head)? {
        Some(Opening::Request(parsed)) => Ok(parsed),
        _ => panic!("{} is no whole request", head.escape_ascii()),
    }
}

#[test]
fn a_length_is_one_plain_number_or_plain_chunks() {
    use Error::*;
    for (lines, expected) in [
        ("X: 1", Ok(Framing::Length(0))),
        ("Content-Length: 007\r\ncontent-length:\t7 ", Ok(Framing::Length(7))),
        ("Content-Length: 9223372036854775807", Ok(Framing::Length(i64::MAX as u64))),
        ("Content-Length: 3\r\nTransfer-Encoding: cHunked", Ok(Framing::Chunked)),
        ("Content-Length: 9223372036854775808", Err(AmbiguousLength)),
        ("Content-Length: 1\r\nContent-Length: 2", Err(AmbiguousLength)),
        ("Content-Length: 1, 1", Err(AmbiguousLength)),
        ("Content-Length: 1 1", Err(AmbiguousLength)),
        ("Content-Length: +1", Err(AmbiguousLength)),
        ("Content-Length: -0", Err(AmbiguousLength)),
        ("Content-Length: 0x1", Err(AmbiguousLength)),
        ("Content-Length:", Err(AmbiguousLength)),
        ("Content-Length: x\r\nTransfer-Encoding: chunked", Err(AmbiguousLength)),
        ("Transfer-Encoding:", Err(AmbiguousLength)),
        ("Transfer-Encoding: chunked,", Err(AmbiguousLength)),
        ("Transfer-Encoding: \"chunked\"", Err(AmbiguousLength)),
        ("Transfer-Encoding: chunked;a=1", Err(AmbiguousLength)),
        ("Transfer-Encoding: chunked\r\nTransfer-Encoding: identity", Err(AmbiguousLength)),
        ("Transfer-Encoding: ,chunked", Err(UnsupportedCoding)),
        ("Transfer-Encoding: identity\r\nTransfer-Encoding: chunked", Err(UnsupportedCoding)),
        ("Transfer-Encoding: \x0bchunked", Err(Malformed)),
        ("Transfer-Encoding : chunked", Err(Malformed)),
        (" Transfer-Encoding: chunked", Err(Malformed)),
        ("X: 1\rTransfer-Encoding: chunked", Err(Malformed)),
    ] {
        let parsed = parse(format!("POST / HTTP/1.1\r\n{lines}\r\n\r\n").as_bytes());
        assert_eq!(parsed.map(|parsed| parsed.framing), expected, "{lines:?}");
    }
    assert_eq!(parse(b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n").err(), Some(AmbiguousLength));
}

#[test]
fn nothing_is_read_behind_a_chunk_that_could_be_read_two_ways() {
    let long_extension = format!("2;{}\r\nhi\r\n0\r\n\r\n", "x".repeat(5000));
    for (chunks, body) in [
        ("2\r\nhi\r\n0\r\n\r\n", Some("hi")),
        (
            "0002 ;a=\"b c\";d\r\nhi\r\nA\t\r\n0\r\n\r\n0\r\n\r\n\r\n00;e\r\nSum: 1\r\n\r\n",
            Some("hi0\r\n\r\n0\r\n\r\n"),
        ),
        ("2\nhi\r\n0\r\n\r\n", None),
        ("2;a\nhi\r\n0\r\n\r\n", None),
        ("2;a\rb\r\nhi\r\n0\r\n\r\n", None),
        ("2;\0\r\nhi\r\n0\r\n\r\n", None),
        ("2\r\nhi\n0\r\n\r\n", None),
        ("2\r\nhixx0\r\n\r\n", None),
        ("2\r\nhi\r\n0\r\n\n", None),
        ("2\r\nhi\r\n0\r\nSum: 1\n\r\n", None),
        ("2\r\nhi\r\n0\r\nSum\r\n\r\n", None),
        ("2\r\nhi\r\n0\r\n", None),
        ("0 2\r\nhi\r\n0\r\n\r\n", None),
        (" 2\r\nhi\r\n0\r\n\r\n", None),
        ("+2\r\nhi\r\n0\r\n\r\n", None),
        ("0x2\r\nhi\r\n0\r\n\r\n", None),
        ("\r\n\r\n", None),
        ("10000000000000002\r\nhi\r\n0\r\n\r\n", None),
        (&long_extension, None),
    ] {
        let input = format!("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}{NEXT}");
        let expected: Vec<_> = body.into_iter().flat_map(|body| [body, ""]).collect();
        assert_eq!(bodies(|sizes| relay_requests(input.as_bytes(), sizes)), expected, "{chunks:?}");
    }
}

#[test]
fn a_connection_persists_only_where_nothing_is_in_doubt() {
    for (head, persists) in [
        ("GET / HTTP/1.1\r\n", true),
        ("GET / HTTP/1.1\r\nConnection: x, Close\r\n", false),
        ("GET / HTTP/1.0\r\n", false),
        ("CONNECT / HTTP/1.1\r\n", false),
        ("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n", true),
        ("GET / HTTP/1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", false),
        ("HTTP/1.1 200 OK\r\nContent-Length: 0, 0\r\n", true),
        ("HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n", true),
        ("HTTP/1.1 204 No Content\r\nContent-Length: 0\r\n", true),
        ("HTTP/1.1 204 No Content\r\nContent-Length: 5\r\n", false),
        ("HTTP/1.0 200 OK\r\nContent-Length: 0\r\nConnection: keep-alive\r\n", false),
        ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", false),
    ] {
        let twice = format!("{head}\r\n").repeat(2).into_bytes();
        let read = bodies(|sizes| relay_requests(&twice, sizes)).len()
            + bodies(|sizes| relay_responses(&twice, sizes, &Method::GET)).len();
        assert_eq!(read, if persists { 2 } else { 1 }, "{head:?}");
    }
}

#[test]
fn only_a_sloppy_line_that_could_be_framing_is_refused() {
    for (lines, body) in [
        ("Script Notice: undefined index\r\nContent-Length : 2", Some("hi")),
        ("Content-Length-Hint \x01", Some("hi!")),
        ("X-Note: no Content-Length: here\r\nsloppy", Some("hi!")),
        ("Content-Length 2", None),
        ("Notice in x.phpTransfer-Encoding: chunked", None),
        ("Script Notice: undefinedContent-Length: 2", None),
        (" Content-Length: 2", None),
        ("X: folded\r\n Content-Length: 2", None),
        ("transfer-encoding: chunked\x7f", None),
        ("Transfer-Encoding\x0b: chunked", None),
        ("Content-Length\x0c: 2", None),
    ] {
        let input = format!("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\n{lines}\r\n\r\nhi!");
        let read = bodies(|sizes| relay_responses(input.as_bytes(), sizes, &Method::GET));
        assert_eq!(read.first().map(String::as_str), body, "{lines:?}");
    }
}

#[test]
fn a_target_passes_byte_for_byte_and_the_framing_is_our_own() {
    let mut parsed = parse(b"\r\nPUT /\xe9<\"#?` HTTP/1.0\nContent-length:02\nx:\xff\nContent-Length: 2\n\n").unwrap();
    for (length, framing) in
        [(Some(2), &b"Content-Length: 2\r\nx: \xff"[..]), (None, b"x: \xff\r\nTransfer-Encoding: chunked")]
    {
        let mut output = Vec::new();
        Encoder::request(&mut parsed.head, length, HeaderCase::AsReceived, &mut output);
        assert_eq!(
            output,
            [b"PUT /\xe9<\"#?` HTTP/1.1\r\n", framing, b"\r\n\r\n"].concat(),
            "{}",
            output.escape_ascii()
        );
    }
}

#[test]
fn a_body_cannot_be_written_longer_or_shorter_than_its_length() {
    let mut head = RequestHead::new(Method::PUT, b"/", Version::HTTP_2, Default::default());
    let output = &mut Vec::new();
    let mut encoder = Encoder::request(&mut head, Some(2), HeaderCase::Title, output);
    assert_eq!([encoder.data(3, output), encoder.data(1, output)], [Err(Error::WrongLength), Ok(&b""[..])]);
    assert_eq!(encoder.end(None, output), Err(Error::WrongLength));
}

#[test]
fn a_head_may_have_as_many_headers_as_the_limit_says() {
    for (count, expected) in [(65, 1), (512, 1), (513, 0)] {
        for start in ["GET / HTTP/1.1", "HTTP/1.1 204 "] {
            let input = format!("{start}\r\n{}\r\n", "a: b\r\n".repeat(count)).into_bytes();
            let (requests, responses) = (relay_requests(&input, &[]), relay_responses(&input, &[], &Method::GET));
            assert_eq!(requests.messages.len() + responses.messages.len(), expected, "{start} {count}");
        }
    }
}

#[test]
fn a_head_may_have_exactly_the_limit_however_it_comes() {
    for (length, count) in [(MAX_HEAD_BYTES, 2), (MAX_HEAD_BYTES + 1, 0)] {
        let input = format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n{NEXT}", "x".repeat(length - 23));
        assert_eq!(bodies(|sizes| relay_requests(input.as_bytes(), sizes)).len(), count);
    }
}

/// A request or a response that is mostly sound, from the pieces that smuggling is made of.
fn message(starts: &'static [&'static str]) -> impl Strategy<Value = String> {
    const LINES: &[&str] = &[
        "Host: h",
        "x-a:b",
        "Trailer: Sum",
        "Connection: content-length, x-a",
        "Connection: keep-alive",
        "Expect: 100-continue",
        "X-Fold: a\r\n b",
        "Content-Length: 5",
        "Transfer-Encoding: chunked",
    ];
    const BODIES: &[&str] = &[
        "\r\n",
        "Content-Length: 5\r\n\r\n0\r\n\r\n",
        "content-length: 022\r\n\r\nGET /next HTTP/1.1\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "transfer-encoding: Chunked\r\n\r\n2;a=b\r\nhi\r\n05 \r\n0\r\n\r\n\r\n0\r\nSum: 1\r\nHost: x\r\n\r\n",
    ];
    let lines = prop::collection::vec((select(LINES), select(&["\r\n", "\r\n", "\n"][..])), 0..3);
    (select(starts), lines, select(BODIES)).prop_map(|(start, lines, body)| {
        format!("{start}\r\n{}{body}", lines.into_iter().flat_map(<[&str; 2]>::from).collect::<String>())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..crate::properties::seeded() })]

    #[test]
    fn hyper_reads_what_is_forwarded_as_the_same_messages(
        messages in prop_oneof![
            prop::collection::vec(message(&["GET / HTTP/1.1", "POST /a?b HTTP/1.1", "PUT http://h HTTP/1.0"]), 1..4),
            prop::collection::vec(message(&["HTTP/1.1 200 OK", "HTTP/1.1 204", "HTTP/1.1 103 Hints", "HTTP/1.0 304 x"]), 1..4),
        ],
        damage in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, "[\\r\\n\\t\\x00\\x0b :;,0-9aé]{0,2}"), 0..3),
        sizes in prop::collection::vec(1..40usize, 1..4),
    ) {
        let mut input = messages.concat().into_bytes();
        for (place, removed, inserted) in damage {
            let start = place.index(input.len() + 1);
            input.splice(start..input.len().min(start + removed), inserted.bytes());
        }
        check(&input, &sizes);
    }
}
