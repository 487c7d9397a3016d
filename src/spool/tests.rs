use std::{future::poll_fn, path::Path};

use proptest::prelude::*;
use tokio::sync::mpsc;

use super::*;

const MIB: usize = 1024 * 1024;

/// Bytes in which no stretch could be taken for another.
fn numbered(length: usize) -> Bytes {
    // Whole words are collected, since an iterator over each byte takes seconds in a debug build.
    let words: Vec<_> = (0..length.div_ceil(8) as u64).map(u64::to_le_bytes).collect();
    Bytes::from(words.into_flattened()).slice(..length)
}

/// A body that has all of its pieces ready.
fn source(mut bytes: Bytes, sizes: &[usize]) -> mpsc::Receiver<Bytes> {
    let (sender, receiver) = mpsc::channel(1 << 20);
    for size in sizes.iter().cycle() {
        if bytes.is_empty() {
            break;
        }
        sender.try_send(bytes.split_to(bytes.len().min(*size))).unwrap();
    }
    receiver
}

/// The build folder is on a real disk, which the system's temporary folder may not be.
fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap()
}

async fn fill(spool: &mut Spool, source: &mut impl Body) {
    poll_fn(|cx| spool.poll_fill(cx, source)).await.unwrap();
}

async fn take(spool: &mut Spool, at_least: usize) -> Vec<u8> {
    let mut taken = Vec::new();
    while taken.len() < at_least {
        let Some(Frame::Data(data)) = poll_fn(|cx| spool.poll_frame(cx)).await.unwrap() else { break };
        taken.extend_from_slice(&data);
    }
    taken
}

async fn until_free(disk: &Disk, budget: &Budget) {
    let freed = async {
        while disk.used() > 0 || budget.used() > 0 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(60), freed).await.unwrap();
}

#[derive(Clone, Copy, Debug)]
enum Storage {
    None,
    Missing,
    Limited(u64),
}

impl Storage {
    fn disk(self, folder: &Path, budget: &'static Budget) -> Option<&'static Disk> {
        match self {
            Self::None => None,
            Self::Missing => Some(Disk::new(folder.join("missing"), u64::MAX, budget)),
            Self::Limited(limit) => Some(Disk::new(folder.into(), limit, budget)),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..crate::properties::seeded() })]

    #[test]
    fn every_byte_comes_out_in_order_whatever_room_there_is(
        sizes in prop::collection::vec(prop_oneof![1..100usize, 1000..20_000usize, 100_000..300_000usize], 0..4),
        storage in prop_oneof![Just(Storage::None), Just(Storage::Missing), (0..8 * MIB as u64).prop_map(Storage::Limited)],
        memory in prop::sample::select(&[1, 300_000, 64 * MIB][..]),
        turns in prop::collection::vec((0..4usize, 1..MIB), 1..6),
    ) {
        let (sent, folder, budget) = (numbered(3 * MIB), folder(), Budget::new(memory));
        let (mut source, disk) = (source(sent.clone(), &[&sizes[..], &[30_000]].concat()), storage.disk(folder.path(), budget));
        let relaying = async {
            let (mut spool, mut received) = (Spool::new(budget, disk), Vec::new());
            for &(polls, wanted) in turns.iter().cycle() {
                // Some fills are left with a write under way, as when the client can take more.
                for _ in 0..polls {
                    let _is_full = poll_fn(|cx| Poll::Ready(spool.poll_fill(cx, &mut source))).await;
                    tokio::task::yield_now().await;
                }
                received.extend(take(&mut spool, wanted).await);
                if spool.is_empty() {
                    let Some(direct) = source.recv().await else { break };
                    received.extend_from_slice(&direct);
                }
            }
            drop(spool);
            if let Some(disk) = disk {
                until_free(disk, budget).await;
            }
            received
        };
        let received = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(relaying);
        prop_assert!(received == sent, "{} bytes", received.len());
    }
}

#[tokio::test]
async fn a_whole_body_can_be_read_again_and_again_and_leaves_no_file() {
    for length in [10, MIB / 2, 3 * MIB + 5] {
        let (sent, folder, budget) = (numbered(length), folder(), Budget::new(64 * MIB));
        let disk = Disk::new(folder.path().into(), 1 << 30, budget);
        let mut spool = Spool::new(budget, Some(disk));
        fill(&mut spool, &mut source(sent.clone(), &[7, 50_000])).await;
        assert_eq!((disk.used() > 0, std::fs::read_dir(&folder).unwrap().count()), (length > MIB, 0));
        for read in [1, length / 2, length] {
            spool.mark();
            take(&mut spool, read).await;
            assert!(spool.rewind() && spool.len() == length as u64);
        }
        assert!(take(&mut spool, usize::MAX).await == sent && !spool.rewind());
        until_free(disk, budget).await;
    }
}

#[tokio::test]
async fn each_body_leaves_the_next_some_of_the_disk() {
    let (folder, budget) = (folder(), Budget::new(64 * MIB));
    let (disk, mut spools) = (Disk::new(folder.path().into(), 8 * MIB as u64, budget), Vec::new());
    for share in [4 * MIB, 2 * MIB, MIB] {
        let (mut spool, before) = (Spool::new(budget, Some(disk)).expecting(Some(u64::MAX)), disk.used());
        fill(&mut spool, &mut source(numbered(9 * MIB), &[1 << 16])).await;
        let taken = (disk.used() - before) as usize;
        assert!((share - MIB / 4..share + MIB / 4).contains(&taken), "{taken} for {share}");
        spools.push(spool);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_folder_that_is_memory_counts_against_the_budget() {
    let budget = Budget::new(8 * MIB);
    let disk = Disk::new("/dev/shm".into(), 1 << 30, budget);
    let mut spool = Spool::new(budget, Some(disk));
    fill(&mut spool, &mut source(numbered(9 * MIB), &[1 << 16])).await;
    assert!((MIB + 1..=2 * MIB).contains(&budget.used()) && disk.used() == budget.used() as u64, "{}", budget.used());
}

#[tokio::test]
async fn bodies_that_wait_in_memory_do_not_shrink_the_reads_of_others() {
    let (budget, mut spools) = (Budget::new(1 << 30), Vec::new());
    let (usual, read) = (budget.read_size(), || budget.copy(&numbered(MIB)));
    for _ in 0..20 {
        let mut spool = Spool::new(budget, None);
        fill(&mut spool, &mut read()).await;
        spools.push(spool);
    }
    assert!(budget.read_size() == usual && budget.is_ample());
    drop(spools);
    let _stalled = [(); 20].map(|()| read());
    assert!(budget.read_size() < usual && !budget.is_ample());
}
