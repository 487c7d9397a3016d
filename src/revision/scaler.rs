//! How many replicas a revision should have. No I/O.
//!
//! It has as many as were needed at any moment of the last `--scale-down-delay`. So it grows at once, and cannot flap: a
//! replica that was needed stays for at least that long.

use std::{num::NonZeroUsize, time::Duration};

use tokio::time::Instant;

/// Demand is sampled this many times in a delay, within the bounds below. A replica stays up to two samples longer.
const SAMPLES: u32 = 20;
const SAMPLE_PAUSE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

#[derive(Clone, Copy, Debug)]
pub struct Scale {
    pub min: usize,
    pub max: NonZeroUsize,
    pub down_delay: Duration,
    /// The slots of one replica; `None` is unlimited.
    pub concurrency: Option<NonZeroUsize>,
}

impl Scale {
    pub fn is_fixed(&self) -> bool {
        self.min == self.max.get()
    }

    /// The one to blame when the app cannot run twice.
    pub fn flag_above_one(&self) -> &'static str {
        if self.min > 1 { "--min-scale" } else { "--max-scale" }
    }

    fn slots(&self) -> usize {
        self.concurrency.map_or(usize::MAX, NonZeroUsize::get)
    }
}

#[derive(Clone)]
pub struct Scaler {
    scale: Scale,
    /// When each replica, from the first on, was last needed.
    last_needed: Vec<Instant>,
}

impl Scaler {
    pub fn new(scale: Scale) -> Self {
        Self { scale, last_needed: Vec::new() }
    }

    /// `demand` is the most slots that were wanted at once since the last call.
    pub fn observe(&mut self, demand: usize, now: Instant) {
        let needed = demand.div_ceil(self.scale.slots()).min(self.scale.max.get());
        self.last_needed.retain(|&last| now - last < self.scale.down_delay);
        self.last_needed.splice(..needed.min(self.last_needed.len()), std::iter::repeat_n(now, needed));
    }

    pub fn replicas(&self) -> usize {
        self.last_needed.len().max(self.scale.min)
    }

    /// The demand above which there would be more replicas.
    pub fn capacity(&self) -> usize {
        if self.replicas() < self.scale.max.get() {
            self.replicas().saturating_mul(self.scale.slots())
        } else {
            usize::MAX
        }
    }

    /// How soon to observe again, unless there is nothing to give up.
    pub fn pause(&self) -> Option<Duration> {
        (self.replicas() > self.scale.min).then(|| self.sample_pause())
    }

    pub fn sample_pause(&self) -> Duration {
        (self.scale.down_delay / SAMPLES).clamp(SAMPLE_PAUSE.0, SAMPLE_PAUSE.1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scaler(min: usize, max: usize, concurrency: usize, delay: u64) -> Scaler {
        let (max, concurrency) = (NonZeroUsize::new(max).unwrap(), NonZeroUsize::new(concurrency));
        Scaler::new(Scale { min, max, down_delay: Duration::from_secs(delay), concurrency })
    }

    /// One demand each second.
    fn replicas<const N: usize>(mut scaler: Scaler, demands: [usize; N]) -> [usize; N] {
        let mut now = Instant::now();
        demands.map(|demand| {
            now += Duration::from_secs(1);
            scaler.observe(demand, now);
            scaler.replicas()
        })
    }

    #[test]
    fn it_grows_at_once_and_shrinks_after_the_delay() {
        assert_eq!(replicas(scaler(0, 3, 1, 2), [0, 9, 1, 1, 0, 0]), [0, 3, 3, 1, 1, 0]);
        assert_eq!(replicas(scaler(1, 5, 4, 2), [4, 5, 0, 0]), [1, 2, 2, 1]);
        assert_eq!(replicas(scaler(0, 3, 0, 0), [1000, 0]), [1, 0]);
    }

    #[test]
    fn bursts_that_come_within_the_delay_never_shrink_it() {
        assert_eq!(replicas(scaler(0, 3, 1, 3), [3, 0, 0, 3, 0, 0, 3]), [3; 7]);
    }

    proptest! {
        #![proptest_config(crate::properties::seeded())]

        /// The model looks back over every observation.
        #[test]
        fn it_has_what_the_busiest_moment_of_the_delay_needed(
            (min, spare, slots, delay) in (0..3usize, 1..4usize, 1..4usize, 1..6u64),
            steps in prop::collection::vec((0..4u64, 0..12usize), 0..60),
        ) {
            let (mut scaler, start) = (scaler(min, min + spare, slots, delay), Instant::now());
            let (mut second, mut seen) = (0, Vec::new());
            for (pause, demand) in steps {
                second += pause;
                seen.push((second, demand));
                scaler.observe(demand, start + Duration::from_secs(second));
                let busiest = seen.iter().filter(|(at, _)| second - at < delay).map(|(_, demand)| *demand).max().unwrap();
                prop_assert_eq!(scaler.replicas(), busiest.div_ceil(slots).clamp(min, min + spare));
                prop_assert!(busiest <= scaler.capacity());
            }
        }
    }
}
