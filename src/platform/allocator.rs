//! mimalloc's settings on Linux.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mimalloc::sys::{mi_option_allow_thp, mi_option_arena_eager_commit, mi_option_arena_reserve};
use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};

/// All of an arena counts towards `ulimit -v`, and its default is 1 GiB.
const ARENA_KIB: std::ffi::c_long = 64 * 1024;

static HAS_DISABLED_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls each entry of this section as a C function. This one needs nothing that `main` sets up.
#[expect(unsafe_code, reason = "Rust's runtime allocates before `main`, and the first allocation reserves an arena")]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = configure;

extern "C" fn configure() {
    mimalloc::option_set(mi_option_arena_reserve, ARENA_KIB);
    // Otherwise the whole arena would count towards `ulimit -d` too, and leave no room for a thread's stack.
    mimalloc::option_set_enabled(mi_option_arena_eager_commit, false);
    // One huge page is twice what an idle proxy needs. mimalloc would ask for them, and some hosts hand them out unasked.
    // A failure here costs only that memory, and there is no log yet to say so in.
    let has_disabled =
        transparent_huge_pages_are_disabled() == Ok(false) && disable_transparent_huge_pages(true).is_ok();
    HAS_DISABLED_HUGE_PAGES.store(has_disabled, Relaxed);
    mimalloc::option_set_enabled(mi_option_allow_thp, false);
}

/// For a child, between fork and exec: it would inherit the setting, and the app may want huge pages.
pub(super) fn restore_huge_pages() -> rustix::io::Result<()> {
    if HAS_DISABLED_HUGE_PAGES.load(Relaxed) { disable_transparent_huge_pages(false) } else { Ok(()) }
}
