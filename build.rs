//! Finds the commit for `--version`. Both crates use this file.

use std::{env, fs, process::Command};

const SHORT: usize = 10;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}

/// `cargo package` notes the commit in this file.
fn of_package() -> Option<String> {
    let text = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(text.split('"').skip_while(|word| *word != "sha1").nth(2)?.into())
}

fn of_checkout() -> Option<String> {
    // A copy of the sources inside some other repository must not take that one's commit.
    git(&["ls-files", "--error-unmatch", "build.rs"])?;
    let moves_with_each_commit = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    if let Some(log) = moves_with_each_commit.filter(|log| fs::exists(log).unwrap_or(false)) {
        println!("cargo::rerun-if-changed={log}");
    }
    git(&["rev-parse", "HEAD"])
}

fn main() {
    // For a build that has only the sources, such as that of an image.
    println!("cargo::rerun-if-env-changed=BUILD_COMMIT");
    let given = env::var("BUILD_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(of_package).or_else(of_checkout).map(|commit| format!("{commit:.SHORT$}"));
    println!("cargo::rustc-env=BUILD_COMMIT={}", commit.as_deref().unwrap_or("unknown commit"));
}
