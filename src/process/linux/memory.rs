//! Telling glibc and the kernel what memory is needed.

#![expect(unsafe_code, reason = "mallopt, malloc_trim and madvise have no safe wrappers")]

use std::ops::Range;

/// By default glibc maps and trims for buffers of a body's size, and each then costs its page faults anew.
pub fn keep_buffers_on_the_heap() {
    // SAFETY: it takes no pointer, and glibc allows the call from any thread at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
    }
}

/// Hands freed heap pages back to the kernel, which glibc otherwise does only at the top of the heap.
pub fn release_free_memory() {
    super::allocator::clear_shelves();
    // SAFETY: as above.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Unmaps the program's code pages, most of which ran once to parse the settings. Those still in use come back from
/// the page cache as they are needed.
pub fn release_start_up_code() {
    let here = release_start_up_code as *const () as usize;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    if let Some(code) = maps.lines().filter_map(file_backed_code).find(|code| code.contains(&here)) {
        // SAFETY: the range is a read-only mapping of our own file, so each page reads the same when it is faulted in again.
        let _ = unsafe { rustix::mm::madvise(code.start as *mut _, code.len(), rustix::mm::Advice::LinuxDontNeed) };
    }
}

/// `start-end permissions offset device inode path`
fn file_backed_code(line: &str) -> Option<Range<usize>> {
    let [range, "r-xp", _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (start, end) = range.split_once('-').filter(|_| inode != "0")?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}
