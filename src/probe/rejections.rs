//! Slowing down for an app that keeps rejecting its probe. Waiting seldom mends a 4xx, and apps log each one.

use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;
use tracing::warn;

use super::Failure;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Some servers answer 404 for a moment, until their routes are set up.
const TELL_AFTER: Duration = Duration::from_millis(500);

/// The run of attempts that have had the same 4xx.
#[derive(Default)]
pub(super) struct Rejections(Option<Run>);

struct Run {
    status: StatusCode,
    began: Instant,
    is_told: bool,
}

impl Rejections {
    /// Takes the result of an attempt, and returns the least pause before the next. That doubles while the run lasts.
    pub fn record(&mut self, failure: Option<&Failure>, log_prefix: &str, now: Instant) -> Duration {
        let Some(failure @ &Failure::Rejected(status)) = failure else {
            self.0 = None;
            return Duration::ZERO;
        };
        self.0.take_if(|run| run.status != status);
        let run = self.0.get_or_insert(Run { status, began: now, is_told: false });
        if now - run.began >= TELL_AFTER && !std::mem::replace(&mut run.is_told, true) {
            warn!("{log_prefix}{failure}, and is slowed down while that lasts; {}", advice(status));
        }
        (now - run.began).min(LONGEST_PAUSE)
    }
}

fn advice(status: StatusCode) -> &'static str {
    match status {
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => "check that the app serves a GET of that path",
        StatusCode::UNAUTHORIZED => "if that path needs credentials, send them with --probe-header",
        _ => "if the app allows only certain hosts, name one with --probe-header 'Host: NAME'",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_rejection_slows_the_probe_down() {
        let (mut rejections, start) = (Rejections::default(), Instant::now());
        let rejected = |status| Some(Failure::Rejected(StatusCode::from_u16(status).unwrap()));
        for (after, failure, pause) in [
            (0, rejected(400), 0),
            (40, rejected(400), 40),
            (9000, rejected(400), 1000),
            (10_000, rejected(404), 0),
            (10_300, rejected(404), 300),
            (11_000, Some(Failure::NotYet("the HTTP probe answered 503".into())), 0),
            (12_000, rejected(404), 0),
            (13_000, None, 0),
        ] {
            let now = start + Duration::from_millis(after);
            assert_eq!(rejections.record(failure.as_ref(), "", now), Duration::from_millis(pause), "{after}");
        }
    }
}
