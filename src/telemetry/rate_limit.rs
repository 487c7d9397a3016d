//! Keeping a warning that every request repeats from flooding the log. No I/O.

use std::{
    collections::HashMap,
    hash::Hash,
    time::{Duration, Instant},
};

const BURST: u32 = 20;
const WINDOW: Duration = Duration::from_secs(10);

/// The keys are places in the code, so their number is bounded.
pub struct RateLimit<K>(HashMap<K, Window>);

struct Window {
    began: Instant,
    events: u32,
}

impl<K: Eq + Hash> RateLimit<K> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// `None` if this event is to be left out. Otherwise, how many like it were left out before it.
    pub fn admit(&mut self, key: K, now: Instant) -> Option<u32> {
        let window = self.0.entry(key).or_insert(Window { began: now, events: 0 });
        let mut skipped = 0;
        if now >= window.began + WINDOW {
            skipped = window.events.saturating_sub(BURST);
            *window = Window { began: now, events: 0 };
        }
        window.events = window.events.saturating_add(1);
        (window.events <= BURST).then_some(skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted_and_hides_no_other_warning() {
        let (mut limit, start) = (RateLimit::new(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| limit.admit("flood", start)).collect::<Vec<_>>(), [0; 20]);
        assert_eq!(limit.admit("other", start), Some(0));
        assert_eq!([(); 2].map(|()| limit.admit("flood", start + WINDOW)), [Some(980), Some(0)]);
    }
}
