//! Several instances at once, and finding the right one.

use std::path::Path;

use rustix::process::Signal;

use crate::support::*;

/// Runs a command with no `--admin`, as the user whose instances are listed in `home`.
async fn command(home: &Path, folder: &Path, arguments: &str) -> (i32, String) {
    let mut command = tokio::process::Command::new(binary());
    command.args(arguments.split(' ')).env("XDG_RUNTIME_DIR", home).current_dir(folder);
    finish(command).await
}

#[tokio::test]
async fn a_command_finds_the_instance_of_its_folder_and_a_killed_one_is_not_listed() {
    let home = tempfile::tempdir().unwrap();
    let start = |name| {
        Setup::app("", name).file("src/deep/file", "").env("XDG_RUNTIME_DIR", home.path().to_str().unwrap()).ready()
    };
    let (mut web, mut api) = (start("ok web").await, start("ok api").await);
    let (home, below_api) = (home.path(), api.folder.path().join("src/deep"));
    let url = |anteroom: &Anteroom| format!("http://localhost:{}", anteroom.address.port());

    let (_, listed) = command(home, home, "list").await;
    assert!(listed.lines().count() == 3 && listed.contains(&url(&web)) && listed.contains(&url(&api)), "{listed}");
    assert!(command(home, &below_api, "status --json").await.1.contains(&format!(r#""url": "{}""#, url(&api))));
    for verb in ["deploy", "rollback", "stop"] {
        assert_eq!(command(home, &below_api, verb).await.0, 0, "{verb}");
    }
    assert_eq!((api.exit_code().await, api.ledger("start").len(), web.ledger("start").len()), (Some(0), 2, 1));

    web.signal(Signal::KILL);
    web.exit_code().await;
    assert_eq!(command(home, home, "list --json").await, (0, "[]\n".into()));
    assert_eq!(home.join("anteroom").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn an_instance_is_found_from_its_apps_folders_and_where_it_was_started_but_not_from_a_sibling() {
    let setup = Setup::app("--dir shop", "").file("shop/src/file", "").file("blog/file", "").file("next/src/file", "");
    let anteroom = setup.ready().await;
    let (home, url) = (anteroom.folder.path(), format!("http://localhost:{}\"", anteroom.address.port()));
    let is_found = async |folder: &str| command(home, &home.join(folder), "status --json").await.1.contains(&url);
    for (folder, expected) in [(".", true), ("shop", true), ("shop/src", true), ("blog", false), ("next", false)] {
        assert_eq!(is_found(folder).await, expected, "{folder}");
    }
    assert_eq!(command(home, &home.join("shop"), "deploy --dir ../next").await.0, 0);
    for (folder, expected) in [(".", true), ("shop", true), ("next", true), ("next/src", true), ("blog", false)] {
        assert_eq!(is_found(folder).await, expected, "{folder}");
    }
}

/// The default ports are tried on a loopback address of the test's own.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn default_ports_give_way_to_another_anteroom_and_to_nothing_else() {
    let ([high, low], home) = (free_port().to_be_bytes(), tempfile::tempdir().unwrap());
    let ip = format!("127.2.{high}.{low}");
    let spawn = |listen: &str| {
        let setup = Setup::app("", "ok").env("ANTEROOM_LISTEN", listen).env("ANTEROOM_ADMIN", &ip);
        setup.env("XDG_RUNTIME_DIR", home.path().to_str().unwrap()).spawn()
    };
    let stranger = App::at(ip.parse().unwrap(), 8012);
    assert_eq!(spawn(&ip).exit_code().await, Some(1));
    stranger.kill().await;

    let first = spawn(&ip);
    first.until_logged(&format!("listening on http://{ip}:8012 ")).await;
    let second = spawn(&ip);
    second.until_logged("another anteroom has port 8012").await;
    second.until_logged("the app is ready").await;
    assert_eq!(command(home.path(), second.folder.path(), "deploy").await.0, 0);
    assert_eq!((first.ledger("start").len(), second.ledger("start").len()), (1, 2));
    assert_eq!(spawn(&format!("{ip}:8012")).exit_code().await, Some(1));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_folder_gets_the_port_that_it_had_last_time() {
    let ([high, low], home) = (free_port().to_be_bytes(), tempfile::tempdir().unwrap());
    let (ip, home) = (format!("127.2.{high}.{low}"), home.path().to_str().unwrap());
    let start = async |folder: &str, expected: u16| {
        std::fs::create_dir_all(format!("{home}/{folder}")).unwrap();
        let setup =
            Setup::app(&format!("--dir {home}/{folder}"), "").env("ANTEROOM_LISTEN", &ip).env("ANTEROOM_ADMIN", &ip);
        let anteroom = setup.env("XDG_RUNTIME_DIR", home).env("XDG_STATE_HOME", home).spawn();
        anteroom.until_logged("listening on").await;
        let ports = format!("http://{ip}:{expected} (status: http://{ip}:{}/", expected + 10);
        assert!(anteroom.log().contains(&ports), "{folder}: {}", anteroom.log());
        anteroom
    };
    drop((start("web", 8012).await, start("api", 8013).await));
    drop((start("api", 8013).await, start("web", 8012).await));
    // A newcomer leaves the port that another folder will want, and a second instance does not change its folder's.
    drop((start("web", 8012).await, start("docs", 8014).await, start("web", 8015).await));
    drop(start("web", 8012).await);

    std::fs::write(format!("{home}/anteroom/ports"), "[{").unwrap();
    drop((start("api", 8012).await, start("web", 8013).await));
    drop(start("web", 8013).await);
}
