//! The C library's allocator, with a shelf of freed blocks for each size in front of it.
//!
//! A request takes some thirty blocks, six of them of 8 or 16 KiB, and a batch of requests frees hundreds at once. glibc
//! keeps only seven of a size at hand, and none above 1 KiB. A shelf hands out the block that was freed last, which is
//! the likeliest to be in the core's cache. `docs/performance.md` compares this with other allocators.

#![expect(unsafe_code, reason = "an allocator cannot be written without it")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    ptr::NonNull,
};

/// Sizes are rounded up to a multiple of this, so that any block on a shelf fits any request for that shelf.
const STEP: usize = 32;
const LARGEST: usize = 16 * 1024;
/// The C library's own, and that of tokio's tasks. Each has its own shelves.
const ALIGNMENTS: [usize; 2] = [16, 128];
/// On all shelves together.
const MOST_BYTES: usize = 4 << 20;

#[global_allocator]
static ALLOCATOR: Shelving = Shelving;

thread_local! {
    static SHELVES: Shelves =
        const { Shelves { tops: [const { [const { Cell::new(None) }; _] }; _], bytes: Cell::new(None) } };
}

/// The first word of a block on a shelf leads to the block below it.
type Link = Option<NonNull<u8>>;

struct Shelves {
    /// By alignment, then by size in steps.
    tops: [[Cell<Link>; LARGEST / STEP + 1]; ALIGNMENTS.len()],
    /// `None` on a thread that keeps no blocks.
    bytes: Cell<Option<usize>>,
}

/// For a thread that lives as long as the process. Any other would take its blocks with it.
pub fn keep_freed_blocks() {
    SHELVES.with(|shelves| shelves.bytes.update(|bytes| bytes.or(Some(0))));
}

/// Gives this thread's blocks back to the C library.
#[cold]
pub fn clear_shelves() {
    for size in (STEP..=LARGEST).step_by(STEP) {
        for layout in ALIGNMENTS.into_iter().filter_map(|align| Layout::from_size_align(size, align).ok()) {
            while let Some(block) = SHELVES.with(|shelves| shelves.take(layout)) {
                // SAFETY: it came from `System` with this layout, and nobody but the shelf had it.
                unsafe { System.dealloc(block.as_ptr(), layout) };
            }
        }
    }
}

/// What is asked of `System` for a layout that has a shelf.
fn shelved(layout: Layout) -> Option<Layout> {
    let align = ALIGNMENTS.into_iter().find(|&align| layout.align() <= align && layout.size() <= LARGEST)?;
    Layout::from_size_align(layout.size().div_ceil(STEP) * STEP, align).ok()
}

impl Shelves {
    fn top(&self, shelved: Layout) -> &Cell<Link> {
        &self.tops[usize::from(shelved.align() > ALIGNMENTS[0])][shelved.size() / STEP]
    }

    fn take(&self, shelved: Layout) -> Link {
        let block = self.top(shelved).get()?;
        // SAFETY: `dealloc` wrote a link there, and nobody has used the block since.
        self.top(shelved).set(unsafe { block.cast::<Link>().read() });
        self.bytes.update(|bytes| bytes.map(|bytes| bytes - shelved.size()));
        Some(block)
    }
}

struct Shelving;

// SAFETY: every block comes from `System` and goes back to it with the same layout, which is at least as large and as
// aligned as its user's. A block has one user or is on one thread's shelf. Nothing here allocates or unwinds.
unsafe impl GlobalAlloc for Shelving {
    // Inlined, these two add half a megabyte to the binary.
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let shelved = shelved(layout);
        match shelved.and_then(|shelved| SHELVES.with(|shelves| shelves.take(shelved))) {
            Some(block) => block.as_ptr(),
            // SAFETY: the caller's size is not zero, and rounding does not lower it.
            None => unsafe { System.alloc(shelved.unwrap_or(layout)) },
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        SHELVES.with(|shelves| match (shelved(layout), shelves.bytes.get()) {
            (Some(shelved), Some(bytes)) => {
                // SAFETY: the caller has given up the block, which is large and aligned enough for a link.
                unsafe { block.cast::<Link>().write(shelves.top(shelved).replace(NonNull::new(block))) };
                shelves.bytes.set(Some(bytes + shelved.size()));
                // Clearing all of them keeps sizes that are no longer asked for from holding the room.
                if bytes + shelved.size() > MOST_BYTES {
                    clear_shelves();
                }
            }
            // SAFETY: `System` made it with this layout, and the caller has given it up.
            (shelved, _) => unsafe { System.dealloc(block, shelved.unwrap_or(layout)) },
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shelved_bytes() -> Option<usize> {
        SHELVES.with(|shelves| shelves.bytes.get())
    }

    #[test]
    fn the_block_freed_last_is_used_first_by_any_size_of_its_step() {
        keep_freed_blocks();
        clear_shelves();
        let (first, second) = (Vec::<u8>::with_capacity(8192), Vec::<u8>::with_capacity(8192));
        let addresses = [second.as_ptr(), first.as_ptr()];
        drop((first, second));
        let again = [Vec::<u8>::with_capacity(8161), Vec::with_capacity(8192)];
        assert_eq!(again.each_ref().map(Vec::as_ptr), addresses);
        assert_eq!(shelved_bytes(), Some(0));
    }

    #[test]
    fn the_shelves_are_bounded_and_only_for_a_thread_that_asks() {
        let blocks = || vec![vec![1u8; LARGEST]; 3 * MOST_BYTES / LARGEST + 5];
        drop(blocks());
        assert_eq!(shelved_bytes(), None);
        keep_freed_blocks();
        drop(blocks());
        assert!((1..=MOST_BYTES).contains(&shelved_bytes().unwrap()));
        clear_shelves();
        assert_eq!(shelved_bytes(), Some(0));
    }

    #[test]
    fn a_block_is_as_aligned_as_was_asked_whatever_was_freed_before() {
        keep_freed_blocks();
        for align in (0..10).map(|power| 1 << power) {
            let layout = Layout::from_size_align(512, align).unwrap();
            // SAFETY: the size is not zero.
            let blocks = [(); 16].map(|()| unsafe { ALLOCATOR.alloc(layout) });
            assert!(blocks.iter().all(|block| !block.is_null() && block.addr() % align == 0), "{align}");
            // SAFETY: each was just allocated with this layout.
            blocks.into_iter().for_each(|block| unsafe { ALLOCATOR.dealloc(block, layout) });
        }
    }

    proptest! {
        #![proptest_config(crate::properties::seeded())]

        #[test]
        fn blocks_in_use_keep_their_contents(steps in prop::collection::vec((0..8u8, 0..LARGEST + 99, 0..10u32), 1..60)) {
            keep_freed_blocks();
            let mut blocks: [Vec<u8>; 8] = Default::default();
            for (owner, size, shift) in steps {
                blocks[usize::from(owner)].resize(size >> shift, owner);
                blocks[usize::from(owner)].shrink_to_fit();
                prop_assert!((0..).zip(&blocks).all(|(owner, block)| *block == vec![owner; block.len()]));
            }
        }
    }
}
