//! Telling a kill for memory from any other SIGKILL.
//!
//! The kernel only counts a cgroup's kills, and does not say whose they were. So the count is followed while a process
//! runs, and a kill that the process has outlived is not held against its later exit.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
/// For a wrapper, such as `npm start`, to follow its killed child.
const WRAPPER_EXIT: Duration = Duration::from_millis(500);

pub(super) trait Evidence {
    /// How many processes of the cgroup have been killed for memory.
    fn kills(&self) -> Option<u64>;

    /// Whether one of the app's processes is on its way out. Freeing a large model's memory takes seconds.
    async fn is_exiting(&self) -> bool;
}

/// The kills that were of other processes.
pub(super) struct OtherKills(pub Option<u64>);

impl OtherKills {
    /// Runs while the process does. Cancel safe.
    pub async fn follow(&mut self, evidence: &impl Evidence) -> Infallible {
        while self.0.is_some() {
            sleep(SAMPLE_PERIOD).await;
            let kills = evidence.kills();
            if kills > self.0 {
                while evidence.is_exiting().await {
                    sleep(WRAPPER_EXIT).await;
                }
                sleep(WRAPPER_EXIT).await;
                self.0 = kills;
            }
        }
        std::future::pending().await
    }

    /// For a process that SIGKILL has just ended.
    pub fn are_exceeded(&self, evidence: &impl Evidence) -> bool {
        self.0.is_some() && evidence.kills() > self.0
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;

    /// One kill, after which its victim takes until `gone` to exit.
    struct Kill {
        at: Instant,
        gone: Instant,
    }

    impl Evidence for Kill {
        fn kills(&self) -> Option<u64> {
            Some(7 + u64::from(Instant::now() >= self.at))
        }

        async fn is_exiting(&self) -> bool {
            (self.at..self.gone).contains(&Instant::now())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_kill_that_the_process_has_not_outlived_counts() {
        for (killed, gone, exited, expected) in [
            (10_900, 10_900, 10_900, true),
            (10_999, 11_000, 11_300, true),
            (10_000, 40_000, 40_100, true),
            (10_001, 10_002, 11_600, false),
            (10_000, 40_000, 41_100, false),
            (99_000, 99_000, 10_000, false),
        ] {
            let (start, millis) = (Instant::now(), Duration::from_millis);
            let kill = Kill { at: start + millis(killed), gone: start + millis(gone) };
            let mut others = OtherKills(kill.kills());
            assert!(timeout(millis(exited), others.follow(&kill)).await.is_err());
            assert_eq!(others.are_exceeded(&kill), expected, "{killed} {gone} {exited}");
        }
    }
}
