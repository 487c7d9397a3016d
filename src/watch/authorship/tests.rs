use super::*;

const TICK: Duration = Duration::from_millis(100);
/// In ticks, as all times here are.
const START: u32 = 8;
const END: u32 = 3000;

/// The ticks at which a deploy begins. `writes` gets the tick and the ticks since the last deploy, and may name a file.
fn deploys(existing: &[&str], mut writes: impl FnMut(u32, u32) -> Option<String>) -> Vec<u32> {
    let (mut authorship, zero) = (Authorship::default(), Instant::now() + PAUSE);
    let (mut revision, mut deploys) = (RevisionId::FIRST, Vec::new());
    let mut known: Vec<String> = existing.iter().map(ToString::to_string).collect();
    for tick in 1..END {
        let (now, age) = (zero + TICK * tick, tick - deploys.last().unwrap_or(&0));
        let change = writes(tick, age).map(|path| {
            let is_new = !known.contains(&path);
            let digest = Some(if path.contains("generated") { 0 } else { tick.into() });
            known.push(path.clone());
            let moment = Moment::Start { revision, since_ready: TICK * age.saturating_sub(START) };
            (moment, Change { path: path.into(), at: std::time::UNIX_EPOCH, is_new, digest })
        });
        if !authorship.edits(change.into_iter(), now).is_empty() || !authorship.due(now).is_empty() {
            revision = revision.next();
            authorship.deployed(Some(revision), now);
            deploys.push(tick);
        }
    }
    deploys
}

#[test]
fn the_last_of_any_even_run_of_saves_is_deployed() {
    for (path, existing) in [("server.js", true), ("views/home.ejs", true), ("views/new.ejs", false)] {
        for (gap, saves) in (1..70).flat_map(|gap| [1, 3, 4, 5, 20].map(|saves| (gap, saves))) {
            let last = 100 + gap * (saves - 1);
            let is_save = |tick: u32| (100..=last).contains(&tick) && (tick - 100).is_multiple_of(gap);
            let deploys = deploys(&[path][..existing.into()], |tick, _| is_save(tick).then(|| path.into()));
            assert!(deploys.last() >= Some(&last), "{path}, {saves} saves {gap} apart: {deploys:?}");
        }
    }
}

#[test]
fn every_kind_of_loop_ends() {
    let at_start = |path: &'static str, when: u32| move |_, age| (age == when).then(|| path.to_owned());
    assert_eq!(deploys(&[], at_start("state.json", 2)).len(), 3);
    assert_eq!(deploys(&[], at_start("state.json", START + 10)).len(), 3);
    assert_eq!(deploys(&["state.json"], at_start("state.json", 2)).len(), 4);
    assert_eq!(deploys(&["stamp.js"], at_start("stamp.js", 2)).len(), 10);
    assert_eq!(deploys(&["generated.js"], at_start("generated.js", 2)).len(), 1);
    assert_eq!(deploys(&[], |tick, age| (age == 2).then(|| format!("store/{tick}.json"))).len(), 2);
    for (existing, period) in
        [&["beat.txt"][..], &[]].into_iter().flat_map(|it| [1, 5, 10, 30].map(|period| (it, period)))
    {
        let deploys = deploys(existing, |tick, _| tick.is_multiple_of(period).then(|| "beat.txt".into()));
        assert!(deploys.len() <= 10 && deploys.last() < Some(&(END / 2)), "{existing:?} every {period}: {deploys:?}");
    }
}
