//! What one revision has answered, for the guard, the status and the metrics.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    ops::{Add, Sub},
    sync::LazyLock,
    time::Duration,
};

use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;

/// "Recent" reaches back between one and two of these.
const HALF_WINDOW: Duration = Duration::from_secs(30);
/// Clients choose their paths, so sources are hashed into a fixed number of groups.
const SOURCES: usize = 1024;
/// The upper ends of the ranges in which response times are counted, in each power of ten from 100 µs on.
const STEPS: [u64; 9] = [100, 150, 200, 250, 300, 400, 500, 600, 750];
const RANGES: usize = 7 * STEPS.len();
const BOUNDS: [Duration; RANGES] = {
    let mut bounds = [Duration::ZERO; RANGES];
    let mut index = 0;
    while index < RANGES {
        bounds[index] = Duration::from_micros(STEPS[index % STEPS.len()] * 10_u64.pow((index / STEPS.len()) as u32));
        index += 1;
    }
    bounds
};

/// One client asking for one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source(u16);

impl Source {
    pub fn new(client: IpAddr, path: &[u8]) -> Self {
        static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        // One IPv6 client has a whole /64 to choose from.
        let client = match client {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => (address.to_bits() >> 64) as u64,
        };
        Self::numbered(KEYS.hash_one((client, path)) as usize)
    }

    pub fn numbered(number: usize) -> Self {
        Self((number % SOURCES) as u16)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub total: u64,
    /// The answers with a status of 500 or above.
    pub errors: u64,
}

impl Count {
    /// From 0 to 1.
    pub fn error_rate(self) -> f64 {
        self.errors as f64 / self.total.max(1) as f64
    }
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { total: self.total + other.total, errors: self.errors + other.errors }
    }
}

impl Sub for Count {
    type Output = Self;

    fn sub(self, part: Self) -> Self {
        Self { total: self.total - part.total, errors: self.errors - part.errors }
    }
}

/// Answers, counted by their source.
///
/// A tally is a tree of small nodes. An array would be as large as a buffer, and as it outlives a burst, it would keep
/// the allocator from giving back a whole page of those.
#[derive(Clone, Default)]
pub struct Tally {
    all: Count,
    by_source: BTreeMap<Source, Count>,
}

impl Tally {
    pub fn add(&mut self, source: Source, is_error: bool) {
        for count in [&mut self.all, self.by_source.entry(source).or_default()] {
            *count = *count + Count { total: 1, errors: is_error.into() };
        }
    }

    fn of(&self, source: Source) -> Count {
        self.by_source.get(&source).copied().unwrap_or_default()
    }

    /// What has been added to `earlier`, which is an older copy of this.
    pub fn since(&self, earlier: &Self) -> Self {
        let by_source = self.by_source.iter().map(|(&source, &now)| (source, now - earlier.of(source)));
        Self { all: self.all - earlier.all, by_source: by_source.collect() }
    }

    pub fn all(&self) -> Count {
        self.all
    }

    pub fn without(&self, source: Source) -> Count {
        self.all - self.of(source)
    }

    pub fn source_of_most_errors(&self) -> Source {
        self.by_source.iter().max_by_key(|(_, count)| count.errors).map_or(Source(0), |(&source, _)| source)
    }
}

/// Every answer up to some moment.
#[derive(Clone)]
pub struct Totals {
    /// From 1xx to 5xx.
    pub by_class: [u64; 5],
    by_time: [u64; RANGES],
    pub time: Duration,
}

impl Totals {
    pub fn count(&self) -> Count {
        Count { total: self.by_class.iter().sum(), errors: self.by_class[4] }
    }

    /// Exact for a time such as 25 ms or 5 s.
    pub fn count_within(&self, time: Duration) -> u64 {
        self.by_time[..BOUNDS.partition_point(|&bound| bound <= time)].iter().sum()
    }
}

#[derive(Clone)]
struct Reading {
    at: Instant,
    totals: Totals,
    /// Only of the answers that the guard goes by.
    tally: Tally,
}

struct Readings {
    latest: Reading,
    /// The older is where "recent" begins. They move only with an answer, so an idle revision needs no timer.
    marks: [Reading; 2],
}

/// How a revision has been doing lately.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Recent {
    pub per_second: f64,
    pub count: Count,
    pub p95: Option<Duration>,
}

pub struct Answers(Mutex<Readings>);

impl Answers {
    pub fn new(now: Instant) -> Self {
        let totals = Totals { by_class: [0; 5], by_time: [0; RANGES], time: Duration::ZERO };
        let latest = Reading { at: now, totals, tally: Tally::default() };
        Self(Mutex::new(Readings { marks: [latest.clone(), latest.clone()], latest }))
    }

    /// `took` is the time until the response began. Without a source, the guard does not see the answer.
    pub fn add(&self, status: StatusCode, took: Duration, source: Option<Source>, now: Instant) {
        let Readings { latest, marks } = &mut *self.0.lock();
        let was_idle = now - std::mem::replace(&mut latest.at, now) > 2 * HALF_WINDOW;
        if was_idle {
            marks.fill(latest.clone());
        } else if now - marks[1].at >= HALF_WINDOW {
            marks[0] = std::mem::replace(&mut marks[1], latest.clone());
        }
        let class = usize::from(status.as_u16() / 100).min(5);
        latest.totals.by_class[class - 1] += 1;
        latest.totals.by_time[BOUNDS.partition_point(|&bound| bound < took).min(RANGES - 1)] += 1;
        latest.totals.time += took;
        if let Some(source) = source {
            latest.tally.add(source, class == 5);
        }
    }

    pub fn totals(&self) -> Totals {
        self.0.lock().latest.totals.clone()
    }

    pub fn tally(&self) -> Tally {
        self.0.lock().latest.tally.clone()
    }

    /// The sum of the tally, without a copy of it.
    pub fn tally_sum(&self) -> Count {
        self.0.lock().latest.tally.all
    }

    /// Of the last minute or so in which it had requests, and when that began.
    pub fn last_tally(&self) -> (Tally, Instant) {
        let Readings { latest, marks: [mark, _] } = &*self.0.lock();
        (latest.tally.since(&mark.tally), mark.at)
    }

    pub fn recent(&self, now: Instant) -> Recent {
        let Readings { latest, marks: [mark, _] } = &*self.0.lock();
        if now - latest.at > 2 * HALF_WINDOW {
            return Recent::default();
        }
        let count = latest.totals.count() - mark.totals.count();
        let within = |bound| latest.totals.count_within(bound) - mark.totals.count_within(bound);
        let p95 = BOUNDS.into_iter().find(|&bound| count.total > 0 && within(bound) * 100 >= count.total * 95);
        Recent { per_second: count.total as f64 / (now - mark.at).as_secs_f64().max(1.0), count, p95 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_figures_follow_the_last_minute_and_the_totals_keep_everything() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let answers = Answers::new(start);
        // Ten a second: two minutes of quick errors, and then two in which every tenth answer is slow.
        for tenth in 0..2400 {
            let status = if tenth < 1200 { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
            let took = millis(if tenth >= 1200 && tenth % 10 == 0 { 280 } else { 3 });
            answers.add(status, took, Some(Source::numbered(1)), start + millis(tenth * 100));
        }
        let end = start + millis(240_000);
        let expected = Recent { per_second: 10.0, count: Count { total: 600, errors: 0 }, p95: Some(millis(300)) };
        assert_eq!(answers.recent(end), expected);
        assert_eq!(answers.recent(end + millis(61_000)), Recent::default());
        assert_eq!(answers.last_tally().0.all(), expected.count);
        let totals = answers.totals();
        assert_eq!((totals.by_class, totals.count_within(millis(250))), ([0, 1200, 0, 0, 1200], 2280));

        let later = end + millis(3_600_000);
        answers.add(StatusCode::OK, Duration::MAX / 2, None, later);
        assert_eq!((answers.recent(later).per_second, answers.last_tally().0.all()), (1.0, Count::default()));
    }

    #[test]
    fn a_client_cannot_become_many_by_changing_the_end_of_its_ipv6_address() {
        let source = |address: &str| Source::new(address.parse().unwrap(), b"/");
        assert_eq!(source("2001:db8::1"), source("2001:db8::ffff:2"));
    }
}
