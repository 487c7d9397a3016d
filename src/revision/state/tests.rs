use std::{
    ffi::OsString,
    fs,
    os::unix::{ffi::OsStringExt, fs::PermissionsExt, process::ExitStatusExt},
    process::Command,
};

use rustix::process::{Signal, getpid, kill_process};

use super::*;
use crate::process::{Environment, Template};

/// Never edit it: it stands for the files that users have.
const FORMAT_1: &str = include_str!("../../../tests/samples/state-1.json");

fn sample() -> State {
    format::decode(FORMAT_1.as_bytes()).unwrap()
}

#[test]
fn format_1_opens_whole() {
    let state = sample();
    assert_eq!((state.table.to_string().as_str(), state.standby()), ("00004 90%, 00009 10%", Some(10.into())));
    let outcomes: Vec<_> = state.revisions.iter().map(|revision| (u64::from(revision.id), revision.outcome)).collect();
    let ended = [
        (3, Outcome::Replaced),
        (5, Outcome::RolledBack),
        (6, Outcome::Failed),
        (7, Outcome::Cancelled),
        (8, Outcome::Withdrawn),
    ];
    assert!(ended.iter().all(|&(id, outcome)| outcomes.contains(&(id, Some(outcome)))) && outcomes.len() == 9);
    let revision = |id: u64| state.revision(id.into()).unwrap();
    assert_eq!(revision(6).failure, Some((Reason::ErrorRateExceeded, "12 of its 12 answers were 5xx".into())));
    assert_eq!((revision(9).guarded_against, revision(9).predecessor), (Some(4.into()), Some(4.into())));
    assert_eq!(revision(10).private_port, Some(41733));
    let Spec { named_folder, folder, command, program, environment } = &*revision(4).spec;
    assert_eq!(
        [named_folder, folder, program],
        ["/srv/app/current", "/srv/app/releases/4", "/srv/app/releases/4/start"].map(Path::new)
    );
    assert_eq!(*command, ["./start".into(), OsString::from_vec(b"caf\xe9".into())]);
    let variables = environment.variables().into_iter().map(|(name, value)| format!("{name}={}", value.fill(81)));
    assert_eq!(Vec::from_iter(variables), ["LISTEN=127.0.0.1:81/", "SECRET=s3", "WORKERS=8"]);
    assert_eq!(
        (environment.files[0].shell["VAULT"].as_str(), &revision(3).run_line.command[..]),
        ("s3", &["./old".into()][..])
    );
    let standing = |release: u8| state.standing(format!("/srv/app/releases/{release}").as_ref()).map(|(_, it)| it);
    assert_eq!(
        [1, 5, 4, 10, 11].map(standing),
        [Some(Standing::RolledBack), Some(Standing::RolledBack), Some(Standing::Served), Some(Standing::Untried), None]
    );
    assert!(format::decode(&format::encode(&state).unwrap()).unwrap() == state);
}

#[test]
fn damage_is_named_and_no_value_is_quoted() {
    let cut =
        (0..FORMAT_1.trim_end().len()).step_by(37).map(|length| (FORMAT_1[..length].to_owned(), "damaged at line"));
    let edited = [
        ("\"format\": 1", "\"format\": 2", "from a newer anteroom"),
        ("\"format\": 1", "\"format\": 0", "there is no format 0"),
        ("\"4\": 90", "\"4\": 91", "do not add up"),
        ("\"4\": 90", "\"3\": 90", "00003 has a share"),
        ("\"number\": 5", "\"number\": 4", "out of order"),
        ("\"number\": 10", "\"number\": 18446744073709551615", "out of range"),
        ("\"created\": 1", "\"created\": 9991", "out of range"),
        ("[\"s3\"]", "\"s3\"", "damaged at line"),
    ];
    for (text, words) in cut.chain(edited.map(|(old, new, words)| (FORMAT_1.replace(old, new), words))) {
        let error = format::decode(text.as_bytes()).err().expect(words).to_string();
        assert!(error.contains(words) && !error.contains("s3"), "{error}");
    }
}

/// It runs itself again as the process that is killed.
#[test]
fn a_kill_at_any_step_of_a_write_leaves_the_old_state_or_the_new() {
    let (old, new) = (sample(), State { table: TrafficTable::all_to(4.into()), ..sample() });
    if let (Ok(folder), Ok(steps)) = (std::env::var("KILLED_IN"), std::env::var("KILLED_AFTER")) {
        let mut left: usize = steps.parse().unwrap();
        let step =
            || left = left.checked_sub(1).unwrap_or_else(|| kill_process(getpid(), Signal::KILL).map(|()| 0).unwrap());
        return StateFile::open(folder.as_ref()).unwrap().write_stepwise(&new, step).unwrap();
    }
    let (folder, mut found) = (tempfile::tempdir().unwrap(), Vec::new());
    // Not through `StateFile`, since a child that another test forks would hold a copy of its lock for a moment.
    let write_old = || fs::write(folder.path().join("anteroom.json"), format::encode(&old).unwrap()).unwrap();
    for steps in 0.. {
        write_old();
        let mut writer = Command::new(std::env::current_exe().unwrap());
        writer.arg("a_kill_at_any_step").env("KILLED_IN", folder.path()).env("KILLED_AFTER", steps.to_string());
        let status = writer.output().unwrap().status;
        let state = format::decode(&fs::read(folder.path().join("anteroom.json")).unwrap()).unwrap();
        assert!(state == old || state == new);
        found.push(state == new);
        if status.signal() != Some(Signal::KILL.as_raw()) {
            assert!(status.success());
            break;
        }
    }
    assert_eq!(found, [false, false, false, false, true, true]);
    let files =
        fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(Vec::from_iter(files), [0o600; 2]);
}

#[test]
fn a_run_line_is_deployed_only_for_what_is_new_in_it() {
    let state = sample();
    let deploy = |edit: &dyn Fn(&mut Spec)| {
        let mut line = Spec::clone(&state.run_line);
        edit(&mut line);
        let Spec { folder, command, environment, .. } =
            state.to_deploy(state.revision(4.into()).unwrap(), &line).unwrap()?;
        let variables = environment.variables().into_iter().filter(|(name, _)| *name != "LISTEN");
        let variables = Vec::from_iter(variables.map(|(name, value)| format!("{name}={}", value.fill(0))));
        Some(format!("{} {} {}", folder.file_name().unwrap().display(), command[0].display(), variables.join(" ")))
    };
    let link = |line: &mut Spec, release: u8| line.folder = format!("/srv/app/releases/{release}").into();
    let set = |environment: &mut Environment| environment.given.insert("NEW".into(), Template::from("1"));
    for seen in [1, 3, 4, 5, 6, 9, 10] {
        assert_eq!(deploy(&|line| link(line, seen)), None);
    }
    assert_eq!(deploy(&|line| link(line, 11)).unwrap(), "11 ./start SECRET=s3 WORKERS=8");
    assert_eq!(deploy(&|line| line.command = vec!["other".into()]).unwrap(), "4 other SECRET=s3 WORKERS=8");
    assert_eq!(
        deploy(&|line| drop((link(line, 5), set(&mut line.environment)))).unwrap(),
        "4 ./start NEW=1 SECRET=s3 WORKERS=8"
    );
    let rotate = |line: &mut Spec| drop(line.environment.files[0].variables.insert("SECRET".into(), "s4".into()));
    assert_eq!(deploy(&rotate).unwrap(), "4 ./start SECRET=s4 WORKERS=8");
    assert_eq!(deploy(&|line| line.environment.files.clear()).unwrap(), "4 ./start WORKERS=8");
}

#[test]
fn a_line_that_was_rolled_back_does_not_return_with_an_unrelated_edit() {
    for (has_served, expected) in [(true, "./start"), (false, "other")] {
        let mut state = sample();
        state.run_line = Arc::new(Spec { command: vec!["other".into()], ..Spec::clone(&state.run_line) });
        (state.revisions[3].run_line, state.revisions[3].has_served) = (Arc::clone(&state.run_line), has_served);
        let mut line = Spec::clone(&state.run_line);
        line.environment.files[0].variables.insert("SECRET".into(), "s4".into());
        assert_eq!(state.to_deploy(state.revision(4.into()).unwrap(), &line).unwrap().unwrap().command[0], expected);
    }
}
