//! Mixed traffic under kills, freezes, deploys, splits, guards, cold rollbacks, scaling, restarts of anteroom and drains,
//! with a ledger on both sides. anteroom has a cap on its memory, the app sends GOAWAY every few requests, and some
//! clients keep their connections, stall or leave. Rounds differ in what is buffered, and one has a full disk and a crowd of
//! silent connections at the limit.
//!
//! `SOAK_SECONDS` sets how long it runs and `SOAK_SEED` what it does, though not how that interleaves.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::{SinkExt, StreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use rustix::process::Signal;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::sleep};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::sync::CancellationToken;

use crate::support::*;

const CONCURRENCY: usize = 3;
const CLIENTS: u64 = 12;
/// So short a delay that replicas come and go all the time.
const SCALING: &str = "--min-scale 0 --max-scale 3 --scale-down-delay 20ms";
const ROUND: Duration = Duration::from_secs(3);
/// Past what a body may keep in memory.
const LARGE: usize = 1_500_000;

struct Variation {
    flags: &'static str,
    /// With 2 MiB of disk, and more silent connections than there are descriptors.
    is_cramped: bool,
}

impl Variation {
    fn buffers_everything(&self) -> bool {
        !self.is_cramped && !self.flags.contains("--buffer")
    }
}

const VARIATIONS: [Variation; 5] = [
    Variation { flags: "", is_cramped: false },
    Variation { flags: "--on-disconnect finish --buffer small", is_cramped: false },
    Variation { flags: SCALING, is_cramped: false },
    Variation { flags: "--buffer off", is_cramped: false },
    Variation { flags: "", is_cramped: true },
];

#[derive(Debug, PartialEq)]
enum Outcome {
    Served,
    /// By a stated limit, or because anteroom had stopped.
    Refused,
    /// By a broken release, before the guard had taken its traffic away.
    Broken,
    Left,
    /// After it had sent all of its request.
    LeftLate,
    /// The app refused its stream, and more of its body had gone out than anteroom had kept.
    ToldToRetry,
    Failed(String),
}

#[derive(Debug)]
struct Entry {
    /// For a POST: its id, and its length unless the client cut it.
    post: Option<(String, Option<usize>)>,
    during: (Instant, Instant),
    outcome: Outcome,
}

fn judge(got: hyper::Result<Got>, is_right: impl Fn(&Got) -> bool) -> Outcome {
    match got {
        Ok(got) if got.status == 200 => {
            assert!(is_right(&got), "a cut or wrong body looked complete: {} bytes", got.bytes.len());
            Outcome::Served
        }
        Ok(got) if got.said().starts_with("500 broken") => Outcome::Broken,
        Ok(got) if got.said() == "503 pending request queue full\n" => Outcome::Refused,
        Ok(got) => Outcome::Failed(got.said()),
        Err(error) => Outcome::Failed(format!("{error:?}")),
    }
}

async fn websocket(stream: TcpStream) -> Outcome {
    use tokio_tungstenite::tungstenite::Error;
    let talking = async {
        let (mut socket, _) = tokio_tungstenite::client_async("ws://localhost/ws", stream).await?;
        for word in ["one", "two"] {
            socket.send(Message::text(word)).await?;
            assert_eq!(socket.next().await.ok_or(Error::ConnectionClosed)??, Message::text(word));
        }
        socket.close(None).await
    };
    match soon("a websocket", talking).await {
        Ok(()) => Outcome::Served,
        Err(Error::Http(response))
            if response.status() == 503
                && response.headers()["proxy-status"] == "anteroom; error=connection_limit_reached" =>
        {
            Outcome::Refused
        }
        Err(error) => Outcome::Failed(error.to_string()),
    }
}

/// Says nothing more until anteroom has given up on it.
async fn stall(stream: TcpStream, request: &str) -> Outcome {
    let mut client = Raw(stream);
    let _is_sent = client.0.write_all(request.as_bytes()).await;
    match &client.rest().await.0 {
        answer if answer.starts_with("HTTP/1.1 408") => Outcome::Left,
        answer if answer.ends_with("pending request queue full\n") => Outcome::Refused,
        answer => Outcome::Failed(answer.clone()),
    }
}

async fn request(address: SocketAddr, id: String, kept: &mut Option<Client>, rng: &mut Rng) -> Entry {
    let (began, mut posted) = (Instant::now(), None);
    let outcome = async {
        let kind = if rng.u8(..) == 0 { u8::MAX } else { rng.u8(0..16) };
        let mut reused = kept.take().filter(|_| ![0, 10, u8::MAX].contains(&kind));
        if let Some(client) = &mut reused
            && !client.is_ready().await
        {
            reused = None;
        }
        let mut client = match reused {
            Some(client) => client,
            None => match TcpStream::connect(address).await {
                Err(_) => return Ok(Outcome::Refused),
                Ok(stream) if kind == 0 => return Ok(websocket(stream).await),
                Ok(mut stream) if kind == 10 => {
                    posted = Some((format!("slow{id}"), Some(2)));
                    let request = format!("POST /post?slow{id} HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\nhi");
                    let _is_sent = stream.write_all(request.as_bytes()).await;
                    sleep(Duration::from_millis(rng.u64(0..10))).await;
                    return Ok(Outcome::LeftLate);
                }
                Ok(stream) if kind == u8::MAX => {
                    let request = format!("POST /post?{id} HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nhi");
                    posted = Some((id, None));
                    return Ok(stall(stream, &request).await);
                }
                Ok(stream) => Client::over(stream, VERSIONS[rng.usize(0..2)]).await?,
            },
        };
        let (length, path) = (rng.usize(1..200), format!("/post?{id}"));
        let outcome = match kind {
            1 => {
                let (mut upload, body) = channel();
                posted = Some((id, None));
                upload.send_data(vec![0; length].into()).await.unwrap();
                let _ =
                    tokio::time::timeout(Duration::from_millis(rng.u64(1..10)), client.send(post(&path, body))).await;
                upload.abort(std::io::ErrorKind::Other.into());
                Outcome::Left
            }
            2 => {
                let _ = client.send(get(&format!("/kibibytes?{length}"), &[])).await?.frame().await;
                Outcome::Left
            }
            3 | 4 => {
                let response = client.send(get(&format!("/kibibytes?{}", length * 4), &[])).await?;
                sleep(Duration::from_millis(rng.u64(0..20))).await;
                judge(Got::read(response).await, |got| got.bytes.len() == length * 4096)
            }
            5 => {
                let response = client.send(get(&format!("/messages?{}", length * 5), &[])).await?;
                sleep(Duration::from_millis(rng.u64(0..20))).await;
                judge(Got::read(response).await, |got| got.bytes.len() == length * 50)
            }
            6 => {
                let _stalled = client.send(get("/kibibytes?10000", &[])).await?;
                sleep(Duration::from_millis(rng.u64(0..50))).await;
                Outcome::Left
            }
            7 => {
                let stall = Duration::from_millis(rng.u64(0..50));
                posted = Some((id, Some(length * 10)));
                // Not `channel`: that loses a last message which another thread sends just before it drops the sender.
                let messages = futures_util::stream::iter(0..length).then(move |message| async move {
                    if message == length / 2 {
                        sleep(stall).await;
                    }
                    tokio::task::yield_now().await;
                    Ok(Frame::data(vec![0; 10].into()))
                });
                let body = BodyExt::boxed(StreamBody::new(messages));
                judge(Got::read(client.send(post(&path, body)).await?).await, |got| got.text().starts_with("soak"))
            }
            8 => {
                let response = client.send(get(&format!("/kibibytes?{}", LARGE / 1000), &[])).await?;
                sleep(Duration::from_millis(rng.u64(0..100))).await;
                judge(Got::read(response).await, |got| got.bytes.len() == LARGE / 1000 * 1024)
            }
            _ => {
                let length = length * 100 + if kind == 9 { LARGE } else { 0 };
                posted = Some((id, Some(length)));
                judge(Got::read(client.send(post(&path, text(vec![0; length]))).await?).await, |got| {
                    got.text().starts_with("soak")
                })
            }
        };
        *kept = Some(client).filter(|_| outcome == Outcome::Served && rng.u8(0..4) > 0);
        Ok(outcome)
    };
    let outcome = outcome.await.unwrap_or_else(|error: hyper::Error| match format!("{error:?}") {
        error if error.contains("REFUSED_STREAM") && matches!(posted, Some((_, Some(LARGE..)))) => Outcome::ToldToRetry,
        error => Outcome::Failed(error),
    });
    Entry { post: posted, during: (began, Instant::now()), outcome }
}

/// Runs clients for as long as `meanwhile` takes.
async fn under_load(address: SocketAddr, rng: &mut Rng, meanwhile: impl Future<Output = ()>) -> Vec<Entry> {
    let stop = CancellationToken::new();
    let clients = (0..CLIENTS).map(|_| {
        let (mut rng, stop) = (rng.fork(), stop.clone());
        tokio::spawn(async move {
            let (mut ledger, mut kept) = (Vec::new(), None);
            while !stop.is_cancelled() {
                ledger.push(request(address, rng.u128(..).to_string(), &mut kept, &mut rng).await);
                sleep(Duration::from_millis(rng.u64(0..8))).await;
            }
            ledger
        })
    });
    let clients: Vec<_> = clients.collect();
    meanwhile.await;
    stop.cancel();
    futures_util::future::join_all(clients).await.into_iter().flat_map(Result::unwrap).collect()
}

/// A process of a revision that has traffic. Scaling may end it at any time, so a signal can come too late.
async fn signal_one(anteroom: &Anteroom, signal: Signal, rng: &mut Rng) -> Option<String> {
    let status = anteroom.status().await;
    let routed: Vec<_> = status["revisions"].as_array()?.iter().filter(|revision| revision["percent"] != 0).collect();
    let routed = rng.choice(routed)?;
    let pid = rustix::process::Pid::from_raw(routed["pids"][0].as_i64()? as i32)?;
    rustix::process::kill_process(pid, signal).ok().map(|()| pid.to_string())
}

async fn split(anteroom: &Anteroom, rng: &mut Rng) {
    let printed = anteroom.succeed("deploy --no-traffic").await;
    let revision = printed.lines().next().unwrap().strip_prefix("Starting revision ").unwrap();
    anteroom.succeed(&format!("traffic {revision}={}", rng.u8(1..100))).await;
}

/// Returns when the app died, from the signal to its being gone.
async fn disturb(anteroom: &Anteroom, rng: &mut Rng, own_requests: &mut usize) -> Option<(Instant, Instant)> {
    let began = Instant::now();
    match rng.u8(0..8) {
        0 => {
            // One that dies before it is ready has its requests refused until the next attempt.
            let pid = signal_one(anteroom, Signal::KILL, rng).await?;
            until("the app to be gone", async || !is_alive(&pid)).await;
            let mut gone = Instant::now();
            let is_listed = async || anteroom.status().await["revisions"].to_string().contains(&format!("[{pid}"));
            until("the exit to be seen", async || !is_listed().await).await;
            *own_requests += 1;
            if anteroom.get("/healthz").await.text().starts_with("the app has failed") {
                anteroom.until_condition("ContainerHealthy", "True").await;
                gone = Instant::now();
            }
            anteroom.until_condition("ContainerHealthy", "True").await;
            return Some((began, gone));
        }
        1 => {
            let pid = signal_one(anteroom, Signal::STOP, rng).await?;
            sleep(Duration::from_millis(rng.u64(10..200))).await;
            // A stop by anteroom wakes it too.
            rustix::process::kill_process(rustix::process::Pid::from_raw(pid.parse().ok()?)?, Signal::CONT).ok()?;
        }
        2 => drop(anteroom.succeed("deploy").await),
        3 => assert_eq!(anteroom.command("deploy --env SCRIPT=crash").await.unwrap().0, 1),
        4 | 5 => split(anteroom, rng).await,
        6 => {
            // Only the guard can get rid of it.
            let mut deploy = anteroom.launch(&["deploy", "--wait-guard", "--env", "SCRIPT=broken broken"]);
            let failing = async {
                loop {
                    anteroom.get(&format!("/{}", rng.u8(..))).await;
                    *own_requests += 1;
                    if let Some(status) = deploy.try_wait().unwrap() {
                        return status;
                    }
                }
            };
            assert!(!soon("the guard", failing).await.success());
            assert!(
                anteroom.read("printed").contains("gets no traffic: ErrorRateExceeded"),
                "{}",
                anteroom.read("printed")
            );
        }
        _ => {
            let (code, printed) = anteroom.command("rollback").await.unwrap();
            assert!(code == 0 || printed.contains("there is no"), "{printed}");
        }
    }
    None
}

fn reconcile(anteroom: &Anteroom, ledger: &[Entry], excused: &[(Instant, Instant)]) {
    let mut at_app = HashMap::new();
    for line in anteroom.ledger("post") {
        let [id, length, busy] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert!(busy.parse::<usize>().unwrap() <= CONCURRENCY, "the app had {busy} requests at once: {line}");
        assert_eq!(at_app.insert(id.to_owned(), length.parse::<usize>().unwrap()), None, "a POST arrived twice");
    }
    assert!(anteroom.ledger("unprobed").is_empty(), "the app got a request before its probe passed");
    for entry in ledger {
        if let Some((id, length)) = &entry.post {
            match (&entry.outcome, at_app.get(id).copied()) {
                (Outcome::Served | Outcome::Broken, seen)
                | (Outcome::Failed(_) | Outcome::LeftLate, seen @ Some(_)) => {
                    assert_eq!(seen, *length, "{entry:?}")
                }
                (_, seen) => assert_eq!(seen, None, "a refused or cut POST looked whole to the app: {entry:?}"),
            }
        }
        let overlaps = |(from, to): &(Instant, Instant)| entry.during.0 <= *to && *from <= entry.during.1;
        assert!(
            !matches!(entry.outcome, Outcome::Failed(_)) || excused.iter().any(overlaps),
            "it failed for no reason: {entry:?}\n{:#?}",
            anteroom.log().lines().filter(|line| line.contains("warning")).collect::<Vec<_>>()
        );
    }
}

async fn round(variation @ Variation { flags, is_cramped }: &Variation, rng: &mut Rng) -> usize {
    let flags = format!(
        "--concurrency {CONCURRENCY} --queue-depth 6 --probe http:/healthz {flags} --keep-warm 0 --stall-timeout 3s --state state --threads {}",
        rng.u8(1..=2)
    );
    println!("a round with {flags}");
    let setup = Setup::app(&flags, "ok soak").env("GOAWAY_AFTER", "20").env("WORKS_ON", "1");
    let setup = if *is_cramped { setup.on_a_small_disk().through("prlimit", &["--nofile=300"]) } else { setup };
    let mut anteroom = setup.through("prlimit", &["--data=134217728"]).ready().await;
    let (descriptors, tasks, heap) = (anteroom.descriptors(), anteroom.metric("tasks").await, anteroom.heap_kib());
    let (mut excused, mut chaos, began) = (Vec::new(), rng.fork(), Instant::now());
    let mut own_requests = 0;
    let disturbing = async {
        let mut silent = Vec::new();
        while began.elapsed() < ROUND {
            for _ in 0..if *is_cramped { 30 } else { 0 } {
                silent.push(anteroom.raw("").await);
            }
            sleep(Duration::from_millis(chaos.u64(20..150))).await;
            excused.extend(disturb(&anteroom, &mut chaos, &mut own_requests).await);
        }
    };
    let mut ledger = under_load(anteroom.address, rng, disturbing).await;
    // Only one revision's tasks and descriptors were counted at the start.
    anteroom.succeed("deploy").await;

    for gauge in
        ["requests_buffering", "queue_length", "requests_in_flight", "buffer_file_bytes", "memory_reserved_bytes"]
    {
        anteroom.until_metric(gauge, 0).await;
    }
    until(&format!("at most {tasks} tasks"), async || anteroom.metric("tasks").await <= tasks).await;
    until(&format!("at most {descriptors} descriptors"), async || anteroom.descriptors() <= descriptors).await;
    until("the memory to be back", async || anteroom.heap_kib() <= heap + 4096).await;
    let is_told_to_retry = |entry: &Entry| entry.outcome == Outcome::ToldToRetry;
    assert!(!variation.buffers_everything() || !ledger.iter().any(is_told_to_retry), "a whole body was not sent again");
    let sent = ledger.len() + own_requests;
    let answered = ledger.iter().filter(|entry| entry.outcome == Outcome::Served).count() + own_requests;
    let counted = anteroom.metric("requests_total").await as usize;
    assert!((answered..=sent).contains(&counted), "{counted} counted, {answered} answered, {sent} sent");

    // A restart under load, which may cut whatever is open, but has to bring the same shares back.
    split(&anteroom, rng).await;
    let (address, shares, signal) =
        (anteroom.address, anteroom.traffic().await, [Signal::KILL, Signal::TERM][rng.usize(..2)]);
    let restarting = async {
        sleep(Duration::from_millis(50)).await;
        let began = Instant::now();
        anteroom.restart(signal).await;
        excused.push((began, Instant::now()));
        assert_eq!(anteroom.traffic().await, shares);
    };
    ledger.extend(under_load(address, rng, restarting).await);

    // A drain under load. Connections that come as the port closes are lost, but no request that has reached the app.
    let mut signalled = Instant::now();
    let draining = async {
        sleep(Duration::from_millis(100)).await;
        signalled = Instant::now();
        anteroom.signal(Signal::TERM);
        assert_eq!(anteroom.exit_code().await, Some(0));
    };
    let drained = under_load(address, rng, draining).await;
    let arrived = anteroom.read("ledger");
    let is_turned_away =
        |entry: &Entry| entry.during.1 > signalled && entry.post.as_ref().is_none_or(|(id, _)| !arrived.contains(id));
    ledger.extend(
        drained.into_iter().filter(|entry| !matches!(entry.outcome, Outcome::Failed(_)) || !is_turned_away(entry)),
    );
    reconcile(&anteroom, &ledger, &excused);
    ledger.iter().filter(|entry| entry.outcome == Outcome::Served).count()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_promises_hold() {
    let setting = |name, default| std::env::var(name).map_or(default, |value: String| value.parse::<u64>().unwrap());
    let (mut rng, began, mut served) = (Rng::with_seed(setting("SOAK_SEED", 1)), Instant::now(), 0);
    while began.elapsed() < Duration::from_secs(setting("SOAK_SECONDS", 8)) {
        for variation in &VARIATIONS {
            served += round(variation, &mut rng).await;
        }
    }
    println!("{served} requests were served");
    assert!(served > 0);
}
