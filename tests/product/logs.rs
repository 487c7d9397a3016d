//! `anteroom logs`.

use crate::support::*;

#[tokio::test]
async fn it_prints_each_revisions_output_and_the_last_words_of_a_crash() {
    let anteroom = Setup::releases("--dir one").ready().await;
    anteroom.fail("logs --crash", "the app has not crashed").await;
    anteroom.fail("deploy --dir bad", "ExitCode1").await;
    anteroom.send(Version::HTTP_11, post("/exit?7", text(""))).await.unwrap();
    anteroom.until_metric("restarts_total", 1).await;
    anteroom.until_condition("Ready", "True").await;
    let crash = anteroom.succeed("logs --crash").await;
    assert!(
        crash.starts_with("Revision 00001 at ") && crash.contains("ExitCode7") && crash.contains("fatal: told to exit"),
        "{crash}"
    );
    assert!(anteroom.succeed("logs 2 --crash").await.contains("SyntaxError: Unexpected token"));
    until("both starts", async || {
        anteroom.succeed("logs").await == "starting ok one\nfatal: told to exit\nstarting ok one\n"
    })
    .await;
    assert!(anteroom.succeed("logs 00002 --follow").await.contains("SyntaxError: Unexpected token <b>\n"));
    anteroom.fail("logs 9", "there is no revision 00009").await;

    assert_eq!(anteroom.ask_admin(get("/logs", &[])).await.status, 200);
    for stranger in [("x-forwarded-for", "192.0.2.1"), ("origin", "http://localhost")] {
        assert_eq!(anteroom.ask_admin(get("/logs", &[stranger])).await.status, 403);
    }
}

#[tokio::test]
async fn following_goes_on_across_a_deploy_and_leaves_nothing_behind() {
    let anteroom = Setup::releases("--dir one --keep-warm 0").ready().await;
    // More than the socket takes at once.
    for _ in 0..40 {
        let _killed_when_dropped = anteroom.launch(&["logs", "--follow"]);
        anteroom.until_printed("starting ok one\n").await;
    }
    let mut following = anteroom.launch(&["logs", "-f"]);
    anteroom.get("/print?first").await;
    anteroom.until_printed("first").await;
    anteroom.succeed("deploy --dir two").await;
    anteroom.get("/print?second").await;
    anteroom.until_printed("starting ok one\nfirst\n[revision 00002]\nstarting ok two\nsecond\n").await;
    anteroom.succeed("stop").await;
    assert!(soon("its end", following.wait()).await.unwrap().success());
}
