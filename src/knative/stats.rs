//! The concurrency and request rate that Knative's autoscaler scrapes.

use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tokio::time::Instant;

use crate::{
    message::Name,
    proxy::{Handler, Observer, ProxyRequest, Record, Stage, Step, document, one_route},
};

const PROXY_REQUEST: Name = Name::new("K-Proxy-Request");
const WINDOW: Duration = Duration::from_secs(1);
/// The scraper reads at most 336 bytes. This is the longest legal pod name, and leaves room for the numbers.
const MAX_NAME_BYTES: usize = 253;

#[derive(Message)]
struct Stat {
    #[prost(string, tag = "1")]
    pod_name: String,
    #[prost(double, tag = "2")]
    average_concurrent_requests: f64,
    #[prost(double, tag = "3")]
    average_proxied_concurrent_requests: f64,
    #[prost(double, tag = "4")]
    request_count: f64,
    #[prost(double, tag = "5")]
    proxied_request_count: f64,
    #[prost(double, tag = "6")]
    process_uptime: f64,
}

/// The activator reports its own requests itself, so the autoscaler needs them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Direct,
    Activator,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    arrivals: u32,
    /// Requests in flight, summed over nanoseconds.
    busy: u64,
}

/// One-second windows, each closed by the first event after its end, so that no timer runs. No I/O.
pub struct Windows {
    started: Instant,
    window_ends: Instant,
    last_event: Instant,
    in_flight: [u32; 2],
    open: [Tally; 2],
    closed: [Tally; 2],
}

impl Windows {
    pub fn new(now: Instant) -> Self {
        let none = [Tally::default(); 2];
        Self { started: now, window_ends: now + WINDOW, last_event: now, in_flight: [0; 2], open: none, closed: none }
    }

    pub fn arrive(&mut self, origin: Origin, now: Instant) {
        self.advance(now);
        self.in_flight[origin as usize] += 1;
        self.open[origin as usize].arrivals += 1;
    }

    pub fn depart(&mut self, origin: Origin, now: Instant) {
        self.advance(now);
        self.in_flight[origin as usize] -= 1;
    }

    fn advance(&mut self, now: Instant) {
        while now >= self.window_ends {
            self.accumulate(self.window_ends);
            self.closed = std::mem::take(&mut self.open);
            // Of the windows without any event, only the last can still be asked for.
            let skipped = (now - self.window_ends).as_secs().saturating_sub(1);
            self.last_event = self.window_ends + Duration::from_secs(skipped);
            self.window_ends = self.last_event + WINDOW;
        }
        self.accumulate(now);
    }

    fn accumulate(&mut self, until: Instant) {
        // Threads read the clock before they take the lock, so time may seem to step back.
        let Some(elapsed) = until.checked_duration_since(self.last_event) else { return };
        for (tally, in_flight) in self.open.iter_mut().zip(self.in_flight) {
            tally.busy += elapsed.as_nanos() as u64 * u64::from(in_flight);
        }
        self.last_event = until;
    }

    fn stat(&mut self, pod_name: &str, now: Instant) -> Stat {
        self.advance(now);
        let [direct, proxied] = self.closed;
        let mean = |busy| Duration::from_nanos(busy).div_duration_f64(WINDOW);
        Stat {
            pod_name: pod_name[..pod_name.floor_char_boundary(MAX_NAME_BYTES)].into(),
            average_concurrent_requests: mean(direct.busy + proxied.busy),
            average_proxied_concurrent_requests: mean(proxied.busy),
            request_count: (direct.arrivals + proxied.arrivals).into(),
            proxied_request_count: proxied.arrivals.into(),
            process_uptime: (self.window_ends - WINDOW - self.started).as_secs_f64(),
        }
    }
}

pub struct Stats(Mutex<Windows>);

impl Stats {
    pub fn start() -> &'static Self {
        crate::forever(Self(Mutex::new(Windows::new(Instant::now()))))
    }

    pub fn handler(&'static self, pod_name: String) -> Handler {
        one_route("/metrics", move || {
            document("application/protobuf", self.0.lock().stat(&pod_name, Instant::now()).encode_to_vec())
        })
    }
}

struct InFlight(&'static Stats, Origin);

impl Stage for Stats {
    fn enter(&'static self, mut call: ProxyRequest) -> Step {
        let is_proxied = call.header(PROXY_REQUEST) == Some(b"activator");
        let origin = if is_proxied { Origin::Activator } else { Origin::Direct };
        self.0.lock().arrive(origin, call.exchange.started());
        call.exchange.observe(InFlight(self, origin));
        Step::Next(call)
    }
}

impl Observer for InFlight {
    fn finished(self: Box<Self>, record: &Record) {
        self.0.0.lock().depart(self.1, record.ended);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_window_has_the_time_weighted_mean() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut windows = Windows::new(start);
        let read = |windows: &mut Windows, millis| {
            let it = windows.stat("pod", at(millis));
            [
                it.average_concurrent_requests,
                it.average_proxied_concurrent_requests,
                it.request_count,
                it.proxied_request_count,
                it.process_uptime,
            ]
        };
        windows.arrive(Origin::Direct, at(0));
        windows.depart(Origin::Direct, at(500));
        windows.arrive(Origin::Activator, at(500));
        assert_eq!(windows.stat("pod", at(999)).encode_to_vec(), b"\x0a\x03pod");
        assert_eq!(read(&mut windows, 1000), [1., 0.5, 2., 1., 1.]);
        assert_eq!(read(&mut windows, 1999), [1., 0.5, 2., 1., 1.]);
        assert_eq!(read(&mut windows, 86_400_100), [1., 1., 0., 0., 86_400.]);
        windows.depart(Origin::Activator, at(86_400_250));
        assert_eq!(read(&mut windows, 86_401_000), [0.25, 0.25, 0., 0., 86_401.]);
        assert_eq!(read(&mut windows, 86_402_000), [0., 0., 0., 0., 86_402.]);
    }

    #[test]
    fn the_longest_message_fits_the_scraper() {
        let start = Instant::now();
        let mut windows = Windows::new(start);
        windows.arrive(Origin::Activator, start);
        assert!(windows.stat(&"p".repeat(999), start + WINDOW).encoded_len() <= 336);
    }
}
