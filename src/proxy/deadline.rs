//! The three timeouts. All start when the request head has been read, so waiting counts.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    pub total: Option<Duration>,
    pub response_start: Option<Duration>,
    pub idle: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timeout {
    Total,
    ResponseStart,
    Idle,
    /// The client's fault, and no deadline: `stall` watches for it.
    Stall,
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Total => "the request timeout",
            Self::ResponseStart => "the response start timeout",
            Self::Idle => "the idle timeout",
            Self::Stall => "the stall timeout",
        })
    }
}

/// One request's timeouts as they run.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    total: Option<Instant>,
    response_start: Option<Instant>,
    idle: Option<Instant>,
    idle_timeout: Option<Duration>,
}

impl Deadlines {
    pub fn start(timeouts: Timeouts, now: Instant) -> Self {
        let after = |timeout: Option<Duration>| now.checked_add(timeout?);
        Self {
            total: after(timeouts.total),
            response_start: after(timeouts.response_start),
            idle: after(timeouts.idle),
            idle_timeout: timeouts.idle,
        }
    }

    pub fn activity(&mut self, now: impl FnOnce() -> Instant) {
        self.response_start = None;
        self.idle = self.idle_timeout.and_then(|timeout| now().checked_add(timeout));
    }

    pub fn next(&self) -> Option<(Instant, Timeout)> {
        let all =
            [(self.total, Timeout::Total), (self.response_start, Timeout::ResponseStart), (self.idle, Timeout::Idle)];
        all.into_iter().filter_map(|(deadline, timeout)| Some((deadline?, timeout))).min()
    }
}

/// A timer for a deadline that mostly moves later. It is only set again when it rings early, so a connection's
/// requests do not touch the runtime's timer wheel.
#[derive(Default)]
pub struct Alarm(Option<Pin<Box<Sleep>>>);

impl Alarm {
    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        let sleep = self.0.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if deadline < sleep.deadline() {
            sleep.as_mut().reset(deadline);
        }
        loop {
            // Asked first, because polling reports nothing to a task that has used up its budget.
            if !sleep.is_elapsed() {
                ready!(sleep.as_mut().poll(cx));
            }
            if sleep.deadline() == deadline {
                return Poll::Ready(());
            }
            sleep.as_mut().reset(deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn activity_disarms_response_start_and_moves_idle_but_not_total() {
        let now = Instant::now();
        let timeouts = Timeouts { total: Some(seconds(10)), response_start: Some(seconds(2)), idle: Some(seconds(3)) };
        let mut deadlines = Deadlines::start(timeouts, now);
        assert_eq!(deadlines.next(), Some((now + seconds(2), Timeout::ResponseStart)));
        deadlines.activity(|| now + seconds(1));
        assert_eq!(deadlines.next(), Some((now + seconds(4), Timeout::Idle)));
        deadlines.activity(|| now + seconds(9));
        assert_eq!(deadlines.next(), Some((now + seconds(10), Timeout::Total)));
    }

    #[tokio::test(start_paused = true)]
    async fn the_alarm_follows_a_deadline_that_moves_either_way() {
        for (first, second) in [(5, 9), (9, 5)] {
            let (start, mut alarm) = (Instant::now(), Alarm::default());
            assert!(poll_fn(|cx| Poll::Ready(alarm.poll_until(cx, start + seconds(first)))).await.is_pending());
            poll_fn(|cx| alarm.poll_until(cx, start + seconds(second))).await;
            assert_eq!(start.elapsed(), seconds(second));
        }
    }
}
