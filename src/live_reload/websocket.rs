//! A websocket that carries one fixed message, to the browser. That takes the handshake and no codec (RFC 6455).

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{StatusCode, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tracing::debug;

use crate::{
    message::{
        Headers, Name, ResponseHead,
        names::{CONNECTION, UPGRADE},
    },
    proxy::{ProxyRequest, ProxyResponse, plain_text},
};

const KEY: Name = Name::new("Sec-Websocket-Key");
const ACCEPT: Name = Name::new("Sec-Websocket-Accept");
const KEY_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const TEXT_FRAME: &[u8] = b"\x81\x06reload";
const CLOSE_FRAME: &[u8] = b"\x88\x00";
const STREAM_BYTES: usize = 64;
/// The task that waits, with its stream.
const TASK_BYTES: usize = 1024;

/// The message is sent when `outdated` resolves. That is `None` if the request does not say which page it is for.
pub(super) fn accept(call: ProxyRequest, outdated: Option<impl Future<Output = ()> + Send + 'static>) -> ProxyResponse {
    let head = &call.request.head;
    let is_handshake = head.version == Version::HTTP_11 && head.headers.lists(UPGRADE, "websocket");
    let Some((key, outdated)) = head.headers.get(KEY).filter(|_| is_handshake).zip(outdated) else {
        return call.answer(plain_text(StatusCode::BAD_REQUEST, "this is the websocket of --live-reload\n"));
    };
    let mut headers = Headers::default();
    headers.append(CONNECTION, b"Upgrade");
    headers.append(UPGRADE, b"websocket");
    let proof = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key, KEY_SUFFIX].concat());
    headers.append(ACCEPT, BASE64_STANDARD.encode(proof).as_bytes());

    let (ours, browsers) = duplex(STREAM_BYTES);
    tokio::spawn(tell(ours, outdated));
    let mut exchange = call.exchange;
    exchange.charge_for(TASK_BYTES);
    exchange
        .switch_protocols(ResponseHead::new(StatusCode::SWITCHING_PROTOCOLS, "", Version::HTTP_11, headers), browsers)
}

async fn tell(mut browser: DuplexStream, outdated: impl Future<Output = ()>) {
    let message = tokio::select! {
        () = outdated => TEXT_FRAME,
        // The script sends nothing, so any byte begins the browser's close frame.
        _ = browser.read_u8() => &[],
    };
    if let Err(error) = browser.write_all(&[message, CLOSE_FRAME].concat()).await {
        debug!("a page has closed its socket for --live-reload: {error}");
    }
}
