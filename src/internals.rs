//! What the benchmarks and the fuzzer call. Not an interface.

use std::{hint::black_box, num::NonZeroUsize, time::Duration};

use tokio::time::Instant;

use crate::{
    client::grpc,
    config::{annotations, flags},
    http1::{Encoder, Opening, RequestParser, oracle},
    knative::{
        stats::{Origin, Windows},
        traces::TraceParent,
    },
    message::{HeaderCase, names},
    net::{AppAddress, ListenAddress, Peer, is_loopback_name},
    pod::{model::WatchEvent, tracker::Tracker},
    probe::{Handler, kubernetes},
    process::env_file,
    proxy::{forwarded, headers},
    telemetry::metrics::{Outcome, metrics},
    upstream::{
        Affinity, Class, HoldClock, Limits, Queueing, ReplicaNumber, RevisionId, Route, Target, admission::FakeReplica,
        split::Split,
    },
};

/// Gives the bytes to every parser of ours. None may panic.
pub fn parse_everything(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = black_box((text.parse::<AppAddress>(), text.parse::<ListenAddress>(), is_loopback_name(&text)));
    let _ = black_box((text.parse::<Handler>(), kubernetes::parse_file(bytes), flags::duration(&text)));
    let _ = black_box(serde_json::from_slice(bytes).map(kubernetes::from_controller));
    black_box((annotations::parse(&text), grpc::unframe(bytes), TraceParent::parse(bytes)));
    let _ = black_box(env_file::parse(&text, &Default::default(), &|_| None));
    relay_http1(bytes);
    if let Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) = serde_json::from_slice(bytes) {
        for seen in &Tracker::new(8080).observe(&pod).exits {
            drop(seen.exit.verdict());
        }
    }
    let built = |name| forwarded::build(&[(name, bytes)].into_iter().collect());
    let pairs = unquoted(&built(names::X_FORWARDED_HOST).unwrap_or(b"host=".into()));
    assert_eq!(pairs.iter().filter(|byte| b"=;,".contains(byte)).count(), 1, "a client added a pair");
    black_box(built(names::X_FORWARDED_FOR));
}

/// Relays the bytes as requests and as responses, and has hyper read the result. The input's length chooses its split.
pub fn relay_http1(bytes: &[u8]) {
    oracle::check(bytes, &[1 + bytes.len() % 5, 1 + bytes.len() % 64]);
}

/// The bytes that stand outside quoted strings.
fn unquoted(value: &[u8]) -> Vec<u8> {
    let mut bytes = value.iter();
    let mut outside = Vec::new();
    let mut is_quoted = false;
    while let Some(&byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' if is_quoted => drop(bytes.next()),
            _ if is_quoted => {}
            _ => outside.push(byte),
        }
    }
    outside
}

pub type Piece = (&'static str, Box<dyn FnMut()>);

/// The work of our own that every request costs, piece by piece.
pub fn hot_pieces() -> Vec<Piece> {
    let direct = [("host", "app.test"), ("user-agent", "curl/8"), ("accept", "*/*")];
    let ingress =
        [("x-forwarded-for", "203.0.113.7, 10.0.0.1"), ("x-forwarded-proto", "https"), ("connection", "keep-alive")];
    let mut windows = Windows::new(Instant::now());
    let stats = move || {
        let now = Instant::now();
        windows.arrive(Origin::Direct, now);
        windows.depart(Origin::Direct, now);
    };
    let count = || {
        metrics().outcome(Outcome::Proxied);
        metrics().response(http::StatusCode::OK);
        metrics().waited(Duration::ZERO);
        metrics().took(black_box(Duration::from_millis(3)));
    };
    vec![
        ("head/direct", rewrite(&direct)),
        ("head/behind an ingress", rewrite(&[direct, ingress].concat())),
        ("admission/free slot", admit(0)),
        ("admission/10 waiters", admit(10)),
        ("admission/10000 waiters", admit(10_000)),
        ("autoscaler stats", Box::new(stats)),
        ("metrics", Box::new(count)),
    ]
}

/// Parses a request's head, edits it for the app, and writes it.
fn rewrite(lines: &[(&str, &str)]) -> Box<dyn FnMut()> {
    let lines: String = lines.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let head = format!("GET / HTTP/1.1\r\n{lines}\r\n");
    let address = ([10, 0, 0, 2], 8012).into();
    let peer = Peer::new(address, address, None);
    Box::new(move || {
        let Ok(Some(Opening::Request(mut parsed))) = RequestParser::default().read(&mut black_box(head.as_bytes()))
        else {
            unreachable!("the head is whole and valid")
        };
        let offer = headers::prepare_request(&mut parsed.head, &peer, None);
        let mut output = Vec::with_capacity(1024);
        let _ = black_box((Encoder::request(&mut parsed.head, Some(0), HeaderCase::Title, &mut output), offer, output));
    })
}

/// One request arrives and one ends, with this many waiting throughout.
fn admit(waiters: usize) -> Box<dyn FnMut()> {
    let concurrency = Some(NonZeroUsize::MIN);
    let hold_clock = HoldClock::PerRequest;
    let now = Instant::now();
    let limits =
        Limits { concurrency, queue_depth: usize::MAX, hold_limit: 0, hold_timeout: Duration::ZERO, hold_clock };
    let mut split = Split::new(limits, fastrand::Rng::new(), now);
    let replica = FakeReplica(RevisionId::FIRST, ReplicaNumber::FIRST);
    let route = Route::Serve(vec![replica]);
    split.publish(vec![Target { revision: RevisionId::FIRST, percent: 100, private_port: None, route }], now);
    let arrive = move |split: &mut Split<FakeReplica, ()>| {
        black_box(split.arrive((Affinity::Any, Queueing::InTurn), false, now, || ((), ())));
    };
    for _ in 0..waiters {
        arrive(&mut split);
    }
    Box::new(move || {
        arrive(&mut split);
        if let Some(queue) = split.queue_of(&replica) {
            queue.release(&replica, Class::Ordinary, Queueing::InTurn);
        }
        black_box(split.next(|| now));
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    /// Valid input for each parser, to be damaged. The fuzzer starts from the same files.
    fn seeds() -> Vec<Vec<u8>> {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds")).unwrap();
        let mut seeds: Vec<_> = folder.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect();
        seeds.sort();
        seeds
    }

    #[test]
    fn no_seed_panics() {
        assert!(seeds().len() >= 10);
        seeds().iter().for_each(|seed| super::parse_everything(seed));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::properties::seeded() })]

        #[test]
        fn no_damaged_input_panics(
            mut input in prop::sample::select(seeds()),
            damage in prop::collection::vec((any::<prop::sample::Index>(), 0..4usize, "[-0-9:\"\\\\;=,/%\\[\\]é\\x00\\n ]{0,12}"), 1..4),
        ) {
            for (place, removed, inserted) in damage {
                let start = place.index(input.len() + 1);
                input.splice(start..input.len().min(start + removed), inserted.bytes());
            }
            super::parse_everything(&input);
        }
    }
}
