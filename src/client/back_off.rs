//! How long to wait before trying again.

use std::time::Duration;

/// An exponential back-off. Its user counts the failures in a row.
#[derive(Clone, Copy)]
pub struct BackOff {
    pub first: Duration,
    pub max: Duration,
}

impl BackOff {
    /// No pause without a failure, `first` after one, and twice as long after each further one, up to `max`.
    pub fn after(self, failures: u32) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
        self.first.saturating_mul(2u32.saturating_pow(doublings)).min(self.max)
    }
}

/// From half of the pause to all of it, so that many pods that lost a server together do not return together.
pub fn jitter(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_limit() {
        let back_off = BackOff { first: Duration::from_millis(250), max: Duration::from_secs(5) };
        let pauses = [0, 1, 2, 3, 5, 6, 33, u32::MAX].map(|failures| back_off.after(failures).as_millis());
        assert_eq!(pauses, [0, 250, 500, 1000, 4000, 5000, 5000, 5000]);
    }

    #[test]
    fn jitter_spreads_over_the_second_half_of_the_pause() {
        fastrand::seed(1);
        let mut pauses: Vec<_> = (0..1000).map(|_| jitter(Duration::from_secs(1)).as_millis()).collect();
        pauses.sort_unstable();
        assert!((500..550).contains(&pauses[0]), "{pauses:?}");
        assert!((950..=1000).contains(&pauses[999]), "{pauses:?}");
    }
}
