//! A budget of file descriptors, so that traffic can never use up those that probes and scrapes need.

use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For listeners, probes, pipes, exporters, and the few connections that are accepted over the limit.
const RESERVED: usize = 96;
/// Bounds memory where the system allows a million descriptors or more.
const MAX_DESCRIPTORS: usize = 131_072;
/// macOS reports no hard limit, but refuses a soft one of infinity. It always allows this many.
const OPEN_MAX: u64 = 10_240;

pub struct Descriptors {
    used: AtomicUsize,
    budget: usize,
    inherited: Rlimit,
}

/// One descriptor's share of the budget, given back on drop.
pub struct Descriptor(&'static Descriptors);

impl Descriptors {
    /// The first call raises the soft limit to the hard one.
    pub fn get() -> &'static Self {
        static DESCRIPTORS: LazyLock<Descriptors> = LazyLock::new(|| {
            let inherited = getrlimit(Resource::Nofile);
            let raised =
                Rlimit { current: inherited.maximum.or(inherited.current.map(|soft| soft.max(OPEN_MAX))), ..inherited };
            let limit = if setrlimit(Resource::Nofile, raised).is_ok() { raised.current } else { inherited.current };
            let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
            let budget = limit.saturating_sub(RESERVED).max(limit / 2).min(MAX_DESCRIPTORS);
            Descriptors { used: AtomicUsize::new(0), budget, inherited }
        });
        &DESCRIPTORS
    }

    /// The limit to hand to the app, which may use `select` and so break on a raised one.
    pub fn inherited_limit(&self) -> Rlimit {
        self.inherited
    }

    /// Clients leave an eighth of the budget, or none of them could be connected to the app.
    pub fn for_client(&'static self) -> Option<Descriptor> {
        self.take(self.budget - self.budget / 8)
    }

    /// A client over the limit may borrow from the first half of that eighth while it is told so.
    pub fn for_surplus(&'static self) -> Option<Descriptor> {
        self.take(self.budget - self.budget / 16)
    }

    /// For a body's temporary file. It borrows likewise, or idle connections could leave it none.
    pub fn for_file(&'static self) -> Option<Descriptor> {
        self.for_surplus()
    }

    pub fn for_app(&'static self) -> Option<Descriptor> {
        self.take(self.budget)
    }

    fn take(&'static self, limit: usize) -> Option<Descriptor> {
        self.used.fetch_update(Relaxed, Relaxed, |used| (used < limit).then_some(used + 1)).ok()?;
        Some(Descriptor(self))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}
