//! The watched files as they are now. Comparing two scans hides the temporary files of an editor's save.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{File, Metadata},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    os::{fd::BorrowedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use ignore::{DirEntry, WalkBuilder};
use parking_lot::Mutex;
use rustix::stdio::{stderr, stdout};

const MAX_ENTRIES: usize = 200_000;
const MAX_DIGESTED: u64 = 256 * 1024;

/// Ignored without any `.gitignore`: what tools and apps write, and people do not edit.
const NOISE_NAMES: &[&str] = &[
    ".git",
    ".hg",
    ".svn",
    ".idea",
    ".vscode",
    ".DS_Store",
    "node_modules",
    ".next",
    ".nuxt",
    ".svelte-kit",
    ".vite",
    "__pycache__",
    ".venv",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    "target",
    ".cache",
    "nohup.out",
];
const NOISE_ENDINGS: &[&str] = &[
    ".log", ".pid", ".sock", ".tmp", ".pyc", ".swp", ".swx", "~", ".db", ".sqlite", ".sqlite3", "-journal", "-wal",
    "-shm",
];

pub fn is_noise(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    NOISE_NAMES.contains(&&*name) || NOISE_ENDINGS.iter().any(|ending| name.ends_with(ending)) || name.starts_with(".#")
}

/// With `anteroom run --watch . > output.txt`, each deploy's own log line would cause the next.
fn is_our_output(file: &Metadata) -> bool {
    static OUTPUTS: LazyLock<Vec<(u64, u64)>> = LazyLock::new(|| {
        let metadata = |output: BorrowedFd| File::from(output.try_clone_to_owned().ok()?).metadata().ok();
        [stdout(), stderr()].into_iter().filter_map(metadata).map(|output| (output.dev(), output.ino())).collect()
    });
    OUTPUTS.contains(&(file.dev(), file.ino()))
}

/// A link is followed once, and not to a folder above the root, which would take in all of the root's neighbours.
fn is_worth_entering(entry: &DirEntry, root: &Path, entered: &Mutex<HashSet<PathBuf>>) -> bool {
    let is_linked_folder = entry.path_is_symlink() && entry.file_type().is_some_and(|kind| kind.is_dir());
    !is_linked_folder
        || entry.path().canonicalize().is_ok_and(|real| !root.starts_with(&real) && entered.lock().insert(real))
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    size: u64,
    /// Unlike the time of modification, it also moves with `chmod +x`, and nothing can set it back.
    changed: SystemTime,
}

#[derive(Clone, Default, PartialEq)]
pub struct Files {
    files: BTreeMap<PathBuf, Stamp>,
    /// With inode and birth time, since a folder that was made anew needs a new watch.
    folders: BTreeMap<PathBuf, (u64, Option<SystemTime>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub path: PathBuf,
    pub is_new: bool,
    pub at: SystemTime,
    /// Of the content, unless the file is gone or large.
    pub digest: Option<u64>,
}

impl Files {
    pub fn scan(roots: &[PathBuf]) -> anyhow::Result<Self> {
        let mut scan = Self::default();
        for root in roots {
            // An editor or a compiler replaces a file, so the watch has to be on its folder.
            if let Some(parent) = root.parent().filter(|_| !root.is_dir()) {
                scan.add(parent.to_owned());
            }
            let own_root = root.clone();
            let entered = Mutex::new(HashSet::new());
            let walk = WalkBuilder::new(root)
                .hidden(false)
                .require_git(false)
                .follow_links(true)
                // So that a folder with two names is found under the same one each time.
                .sort_by_file_name(Ord::cmp)
                .filter_entry(move |entry| !is_noise(entry.path()) && is_worth_entering(entry, &own_root, &entered))
                .build();
            for entry in walk.filter_map(|entry| entry.inspect_err(|error| tracing::debug!("--watch: {error}")).ok()) {
                // It is the folder of the link's target that hears of a save.
                if entry.path_is_symlink()
                    && let Some(folder) = entry
                        .path()
                        .canonicalize()
                        .ok()
                        .filter(|it| it.is_file())
                        .and_then(|it| Some(it.parent()?.into()))
                {
                    scan.add(folder);
                }
                scan.add(entry.into_path());
                anyhow::ensure!(
                    scan.files.len() + scan.folders.len() <= MAX_ENTRIES,
                    "--watch {}: more than {MAX_ENTRIES} files; watch a smaller folder, or list some in .gitignore",
                    root.display()
                );
            }
        }
        Ok(scan)
    }

    fn add(&mut self, path: PathBuf) {
        match path.metadata() {
            Ok(it) if it.is_dir() => drop(self.folders.insert(path, (it.ino(), it.created().ok()))),
            Ok(it) if it.is_file() && !is_our_output(&it) => {
                let changed = UNIX_EPOCH + Duration::new(it.ctime().unsigned_abs(), it.ctime_nsec() as u32);
                self.files.insert(path, Stamp { inode: it.ino(), size: it.size(), changed });
            }
            _ => {}
        }
    }

    /// Takes in files that are watched from now on. What is known already stays, so that no change to it is missed.
    pub fn adopt(&mut self, newcomers: Self) {
        for (path, stamp) in newcomers.files {
            self.files.entry(path).or_insert(stamp);
        }
    }

    /// Makes the file a change in the next scan.
    pub fn forget(&mut self, path: &Path) {
        self.files.remove(path);
    }

    pub fn new_folders<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a PathBuf> {
        self.folders
            .iter()
            .filter(|(path, identity)| earlier.folders.get(*path) != Some(identity))
            .map(|(path, _)| path)
    }

    pub fn changes_since(&self, earlier: &Self) -> Vec<Change> {
        let written =
            self.files.iter().filter(|(path, stamp)| earlier.files.get(*path) != Some(stamp)).map(|(path, _)| path);
        let removed = earlier.files.keys().filter(|path| !self.files.contains_key(*path));
        let digest = |path: &PathBuf| {
            let content = self
                .files
                .get(path)
                .filter(|stamp| stamp.size <= MAX_DIGESTED)
                .and_then(|_| std::fs::read(path).ok())?;
            Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(content))
        };
        let at = |path: &PathBuf| self.files.get(path).map_or_else(SystemTime::now, |stamp| stamp.changed);
        let change = |path: &PathBuf| Change {
            path: path.clone(),
            is_new: !earlier.files.contains_key(path),
            at: at(path),
            digest: digest(path),
        };
        written.chain(removed).map(change).collect()
    }
}
