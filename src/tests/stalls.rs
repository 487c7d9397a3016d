//! Clients that stop sending, or never close.

use std::num::NonZeroUsize;

use http::{Request, Version};
use tokio::time::Instant;

use super::harness::*;
use crate::{
    proxy::{
        BufferMode, DEFAULT_STALL_TIMEOUT,
        OnDisconnect::{Cancel, Finish},
    },
    telemetry::metrics::Outcome,
};

/// A stall is found by sampling once a second, and the first sample only starts the count.
fn assert_cut_in_time(began: Instant) {
    let allowed = DEFAULT_STALL_TIMEOUT..=DEFAULT_STALL_TIMEOUT + seconds(2);
    assert!(allowed.contains(&began.elapsed()), "cut after {:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_stalls_gets_a_408() {
    const HALF_A_POST: &str = "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n\r\nhi";
    // A gRPC call may pause, but HTTP/1 cannot carry one.
    const NO_CALL: &str =
        "POST / HTTP/1.1\r\nHost: h\r\nContent-Type: application/grpc\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (buffer, on_disconnect) in [(BufferMode::All, Cancel), (BufferMode::Off, Cancel), (BufferMode::Off, Finish)] {
        let mut app = App::start();
        let concurrency = Some(NonZeroUsize::MIN);
        let anteroom = Setup { buffer, on_disconnect, concurrency, ..Setup::default() }.start(app.address);
        let is_streamed = buffer == BufferMode::Off;

        for (request, reaches_app) in [(HALF_A_POST, is_streamed), (NO_CALL, true)] {
            let began = Instant::now();
            let mut client = anteroom.raw(request).await;
            let _seen = if reaches_app { Some(app.next().await) } else { None };
            let answer = client.rest().await;
            assert!(answer.starts_with("HTTP/1.1 408") && answer.ends_with("has stopped coming\n"), "{answer}");
            assert_cut_in_time(began);
        }

        let began = Instant::now();
        let (_upload, body) = channel();
        let response = anteroom.begin(Version::HTTP_2, Request::post("/").body(body).unwrap()).await;
        let _seen = if is_streamed { Some(app.next().await) } else { None };
        assert_eq!(eventually(response).await.unwrap().status(), 408);
        assert_cut_in_time(began);

        // The one slot is free again.
        assert_eq!(app.serve(&mut anteroom.client(Version::HTTP_11).await).await.status(), 200);
        assert_eq!(anteroom.outcomes()[..3], [Outcome::ClientStalled; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tunnels_client_that_never_closes_loses_its_slot_and_then_its_connection() {
    let app = RawApp::start();
    let anteroom = Setup::default().start(app.address);
    let (mut client, server) = anteroom.tunnel(&app).await;
    let began = Instant::now();
    anteroom.server.close();
    drop(server);
    assert_eq!(instantly(client.rest()).await, "");
    eventually(anteroom.idle()).await;
    assert_eq!(began.elapsed(), seconds(5));
    eventually(anteroom.disconnected()).await;
    assert!((seconds(14)..=seconds(15)).contains(&began.elapsed()), "closed after {:?}", began.elapsed());
}
