//! The async runtime that both modes run on.

use std::{num::NonZeroUsize, process::ExitCode, time::Duration};

use anyhow::Context;
use nix::sys::signal::SigSet;
use tokio::runtime::Builder;

use crate::{platform, telemetry::overload};

/// A thread for blocking work holds a heap of its own for as long as it lives.
const SPARE_THREAD_LIFE: Duration = Duration::from_secs(1);

pub fn block_on(
    threads: NonZeroUsize,
    main: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    // A launcher may have left signals blocked, as `perf record` does, and every thread and the app would inherit that.
    SigSet::empty().thread_set_mask().context("cannot unblock signals")?;
    let mut builder =
        if threads == NonZeroUsize::MIN { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(threads.get()).max_blocking_threads(8).thread_keep_alive(SPARE_THREAD_LIFE);
    builder.on_thread_park(platform::memory::release_if_asked).on_thread_stop(platform::memory::note_activity);
    let runtime = builder.enable_all().build().context("cannot start")?;
    runtime.spawn(platform::memory::release_after_activity());
    runtime.spawn(overload::summarise_refusals());
    let result = runtime.block_on(main);
    // Dropping it would drop every task, and some of them start others as they go.
    std::mem::forget(runtime);
    result
}
