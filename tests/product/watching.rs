//! `--watch`.

use crate::support::*;

async fn until_serving(anteroom: &Anteroom, name: &str) {
    until(name, async || anteroom.get("/").await.text().starts_with(name)).await;
}

fn deploys(anteroom: &Anteroom) -> Vec<String> {
    anteroom
        .log()
        .lines()
        .filter_map(|line| Some(line.strip_prefix("anteroom: ")?.strip_suffix(" changed; deploying")?.into()))
        .collect()
}

#[tokio::test]
async fn an_edit_deploys_and_a_bad_one_leaves_the_last_good_version() {
    let anteroom = Setup::app("--watch script", "ok first").ready().await;
    anteroom.write("script", "crash");
    anteroom.until_logged("revision 00002 failed").await;
    assert!(anteroom.get("/").await.text().starts_with("first"));
    anteroom.write("script", "ok third");
    until_serving(&anteroom, "third").await;
    assert_eq!(deploys(&anteroom), ["script", "script"]);
}

#[tokio::test]
async fn ignored_files_and_the_apps_own_writes_deploy_nothing() {
    let app = r#"exec 3>>journal.txt; echo $$ >&3; echo $$ > app.log; mkdir -p cache; echo $$ > cache/$$.json; sleep 0.3; exec "$APP""#;
    let anteroom = Setup::shell("--watch .", app).file(".gitignore", "/build\r\nledger\r\nscript\r\n").ready().await;
    for folder in ["build", "node_modules", "src/deep"] {
        std::fs::create_dir_all(anteroom.folder.path().join(folder)).unwrap();
    }
    for round in 1..=3 {
        anteroom.write("script", &format!("ok round{round}"));
        for file in ["build/out.js", "node_modules/a.js", "src/deep/main.js"] {
            anteroom.write(file, &round.to_string());
        }
        until_serving(&anteroom, &format!("round{round}")).await;
    }
    assert_eq!(deploys(&anteroom), ["src/deep/main.js"; 3]);
}

#[tokio::test]
async fn a_server_that_reloads_itself_is_left_alone() {
    let anteroom =
        Setup::run("--watch main.js -- sh ./nodemon").file("nodemon", r#""$APP"; true"#).env("APP", &test_app());
    let anteroom = anteroom.file("main.js", "").ready().await;
    anteroom.write("main.js", "edited");
    anteroom.until_logged("nodemon reloads by itself").await;
    assert_eq!(anteroom.status().await["revisions"].as_array().unwrap().len(), 1);
}
