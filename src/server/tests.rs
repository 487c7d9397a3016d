//! Connections on in-memory streams, with a paused clock.

use std::net::{Ipv4Addr, SocketAddr};

use bytes::Bytes;
use http::Response;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};

use super::*;
use crate::{
    budget::Budget,
    http1::{Opening, RequestParser},
    message::{Body, Frame},
};

/// To a server that answers each request with its target and the length of its body, in the header `Seen`.
fn connect() -> (&'static Server, BufReader<DuplexStream>) {
    let handler: Handler = Arc::new(|mut call| {
        Box::pin(async move {
            let mut length = 0;
            while let Some(frame) = poll_fn(|cx| call.request.body.poll_frame(cx)).await.unwrap() {
                length += if let Frame::Data(data) = frame { data.len() } else { 0 };
            }
            let response = Response::builder()
                .header("seen", format!("{} {length}", str::from_utf8(call.request.head.path_and_query()).unwrap()));
            Ok(call.answer(response.body(Bytes::new()).unwrap()))
        })
    });
    connect_to(handler, ServerSettings::plain(Budget::new(1 << 20)))
}

fn connect_to(handler: Handler, settings: ServerSettings) -> (&'static Server, BufReader<DuplexStream>) {
    let (server, (ours, theirs)) = (Server::new(handler, settings), duplex(64));
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
    let peer = Arc::new(Peer::new(address, address, None));
    let (client, generation) =
        (ClientConnection::new(Box::new(theirs), settings.budget), server.shared.phases.generation());
    server.tasks.spawn(async move { server.serve_connection(&client, &peer, generation).await });
    (server, BufReader::new(ours))
}

async fn seen(client: &mut (impl AsyncBufReadExt + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(client.read_line(&mut head).await.unwrap(), 0, "{head}");
    }
    head.lines().find_map(|line| line.strip_prefix("Seen: ")).expect(&head).into()
}

#[tokio::test(start_paused = true)]
async fn each_request_of_a_pipeline_ends_where_its_framing_says() {
    let (reader, mut writer) = tokio::io::split(connect().1);
    let line = "POST /?q={\"a\":1} HTTP/1.1\r\n";
    let bodies = [
        "\r\n".to_owned(),
        format!("Content-Length: {}\r\n\r\n{line}\r\n", line.len()),
        format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{line}\r\n0\r\nSum: 1\r\n\r\n", line.len()),
        "\r\n".to_owned(),
    ];
    tokio::spawn(async move { writer.write_all(bodies.map(|body| format!("{line}{body}")).concat().as_bytes()).await });
    let mut reader = BufReader::new(reader);
    for length in [0, line.len(), line.len(), 0] {
        assert_eq!(seen(&mut reader).await, format!("/?q={{\"a\":1}} {length}"));
    }
}

#[tokio::test(start_paused = true)]
async fn idling_has_no_limit_but_a_head_has_one_from_its_first_byte() {
    let (_, mut client) = connect();
    for pause in [0, 1, 3600] {
        for piece in ["GET / HT", "TP/1.1\r\n\r\n"] {
            sleep(Duration::from_secs(if piece.starts_with("GET") { pause } else { 59 })).await;
            client.write_all(piece.as_bytes()).await.unwrap();
        }
        assert_eq!(seen(&mut client).await, "/ 0");
    }
    client.write_all(b"GET / HT").await.unwrap();
    let (began, mut answer) = (Instant::now(), String::new());
    client.read_to_string(&mut answer).await.unwrap();
    assert_eq!((&answer[..12], began.elapsed()), ("HTTP/1.1 408", DEFAULT_HEAD_TIMEOUT));
}

#[tokio::test(start_paused = true)]
async fn a_head_that_has_begun_is_served_though_the_server_closes_and_a_dead_client_is_given_up_on() {
    let (server, mut client) = connect();
    client.write_all(b"GET /late HT").await.unwrap();
    server.close();
    sleep(Duration::from_millis(500)).await;
    client.write_all(b"TP/1.1\r\n\r\n").await.unwrap();
    assert_eq!(seen(&mut client).await, "/late 0");
    timeout(Duration::from_secs(11), server.closed()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_http2_client_that_is_sent_away_still_gets_its_finished_response() {
    const SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    const GET_AND_HALF_A_HEAD: &[u8] = b"\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01h\0\0\x06\x01";
    let handler: Handler = Arc::new(|call| Box::pin(async { Ok(call.answer(Response::new(vec![b'~'; 9000].into()))) }));
    let (_, mut client) = connect_to(
        handler,
        ServerSettings { head_timeout: Duration::from_secs(1), ..ServerSettings::plain(Budget::new(1 << 20)) },
    );
    client.write_all(&[SETTINGS, GET_AND_HALF_A_HEAD].concat()).await.unwrap();
    sleep(Duration::from_secs(5)).await;
    let mut frames = Vec::new();
    client.read_to_end(&mut frames).await.unwrap();
    assert!(frames.split(|&byte| byte != b'~').any(|run| run.len() == 9000), "{} bytes", frames.len());
}

#[tokio::test(start_paused = true)]
async fn an_http2_client_that_ignores_the_goaway_has_its_later_streams_refused() {
    const SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    const PONG: &[u8] = b"\0\0\x08\x06\x01\0\0\0\0anything";
    const FIFTH_IS_REFUSED: &[u8] = b"\0\0\x04\x03\0\0\0\0\x05\0\0\0\x07";
    let get = |stream: u8| [b"\0\0\x06\x01\x05\0\0\0", &[stream][..], b"\x82\x86\x84\x01\x01h"].concat();
    let handler: Handler = Arc::new(|call| {
        Box::pin(async {
            sleep(Duration::from_secs(5)).await;
            Ok(call.answer(Response::new("~served~".into())))
        })
    });
    let (server, client) = connect_to(handler, ServerSettings::plain(Budget::new(1 << 20)));
    let (mut reader, mut writer) = tokio::io::split(client);
    tokio::spawn(async move {
        writer.write_all(&[SETTINGS, &get(1)].concat()).await?;
        server.discourage_reuse();
        for frame in [PONG.to_vec(), get(3), get(5)] {
            sleep(Duration::from_millis(700)).await;
            writer.write_all(&frame).await?;
        }
        std::io::Result::Ok(())
    });
    let mut frames = Vec::new();
    reader.read_to_end(&mut frames).await.unwrap();
    let count = |wanted: &[u8]| frames.windows(wanted.len()).filter(|window| *window == wanted).count();
    assert_eq!((count(b"~served~"), count(FIFTH_IS_REFUSED)), (2, 1));
}

/// The budget is charged for these by constants, which hold only while the futures stay this small.
#[tokio::test]
async fn an_idle_connection_and_a_quiet_stream_are_small() {
    let (server, address) = (connect().0, SocketAddr::from((Ipv4Addr::LOCALHOST, 1)));
    let (peer, generation) = (Arc::new(Peer::new(address, address, None)), server.shared.phases.generation());
    let idle = size_of_val(&server.connection(Arc::clone(&peer), generation, None, Claim::Reserve));
    let client = ClientConnection::new(Box::new(tokio::io::empty()), server.shared.settings.budget);
    let mut connection = http1::Connection::new(&server.shared, &peer, generation, &client);
    let Ok(Some(Opening::Request(request))) = RequestParser::default().read(&mut &b"GET / HTTP/1.1\r\n\r\n"[..]) else {
        panic!("the head is whole");
    };
    let relay = size_of_val(&connection.relay(request));
    assert!(idle <= 512 && relay <= 1024, "{idle} and {relay} bytes");
}
