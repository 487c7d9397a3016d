//! The Pod watch, against an API server that answers as the test says. `tests/external/cluster` uses a real one.

use std::sync::Arc;

use http::Response;
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};

use crate::support::*;

struct Cluster {
    api: App,
    port: u16,
    authority: String,
}

impl Cluster {
    /// A scripted app behind TLS.
    async fn start() -> Self {
        let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::try_from(pair.signing_key.serialize_der()).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(
            config.with_single_cert(vec![pair.cert.der().clone()], key).unwrap(),
        ));
        let (api, port) = (App::start(), free_port());
        let (listener, behind) = (tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap(), api.port);
        tokio::spawn(async move {
            loop {
                let securing = acceptor.accept(listener.accept().await.unwrap().0);
                tokio::spawn(async move {
                    let mut plain = tokio::net::TcpStream::connect(("127.0.0.1", behind)).await?;
                    tokio::io::copy_bidirectional(&mut securing.await?, &mut plain).await
                });
            }
        });
        Self { api, port, authority: pair.cert.pem() }
    }

    fn sidecar(&self, app_port: u16, flags: &str) -> Setup {
        let setup = Setup::sidecar(app_port, flags).file("ca.crt", &self.authority).file("token", "first\n");
        setup.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", &self.port.to_string())
    }

    async fn list(&mut self, app: Value) {
        let seen = self.api.next().await;
        assert_eq!(
            seen.request.uri(),
            "/api/v1/namespaces/default/pods?fieldSelector=metadata.name%3Dhello-pod&resourceVersion=0"
        );
        seen.answer(200, &json!({"metadata": {"resourceVersion": "7"}, "items": [pod(app)]}).to_string());
    }

    async fn watch(&mut self) -> Watch {
        let (seen, (events, body)) = (self.api.next().await, channel());
        assert!(seen.request.uri().query().unwrap().contains("hello-pod&watch=true"));
        seen.respond(Response::new(body));
        Watch(events)
    }

    async fn event(&mut self) -> Value {
        let mut seen = self.api.next().await;
        assert_eq!(seen.path(), "/api/v1/namespaces/default/events");
        let event = serde_json::from_slice(&seen.body().await.unwrap()).unwrap();
        seen.answer(201, "{}");
        event
    }
}

struct Watch(Sender);

impl Watch {
    async fn send(&mut self, kind: &str, object: Value) -> bool {
        self.0.send_data(format!("{}\n", json!({"type": kind, "object": object})).into()).await.is_ok()
    }
}

fn pod(mut app: Value) -> Value {
    app["name"] = "app".into();
    json!({
        "metadata": {"uid": "u", "resourceVersion": "8"},
        "spec": {"containers": [{"name": "app"}, {"name": "queue-proxy"}]},
        "status": {"containerStatuses": [app]},
    })
}

fn running() -> Value {
    json!({"state": {"running": {}}})
}

fn ended(reason: &str, code: i32, restarts: u32) -> Value {
    let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    let end = json!({"exitCode": code, "reason": reason, "message": "secret", "containerID": restarts.to_string(), "finishedAt": now});
    json!({"state": {"terminated": end}, "restartCount": restarts})
}

#[tokio::test]
async fn the_loss_of_the_app_gets_its_reason_from_the_pod() {
    let (mut cluster, app) = (Cluster::start().await, App::start());
    let anteroom = cluster.sidecar(app.port, "--hold-timeout 1h").ready().await;
    let (port, held) = (app.kill().await, anteroom.begin("/"));
    anteroom.until_metric("queue_length", 1).await;
    cluster.list(running()).await;
    let mut watch = cluster.watch().await;
    assert_eq!(anteroom.condition("ContainerHealthy").await["reason"], "Unreachable");

    watch.send("MODIFIED", pod(ended("OOMKilled", 137, 0))).await;
    assert!(anteroom.until_condition("ContainerHealthy", "OOMKilled").await.ends_with("\nsecret"));
    let event = cluster.event().await;
    assert!(
        event["reason"] == "OOMKilled"
            && event["involvedObject"]["uid"] == "u"
            && !event.to_string().contains("secret"),
        "{event}"
    );

    let mut app = App::on(port);
    app.next().await.answer(200, "");
    assert_eq!(held.await.unwrap().status, 200);
    watch.send("MODIFIED", pod(json!({"state": {"running": {}}, "restartCount": 1}))).await;
    anteroom.until_metric("restarts_total", 1).await;
    assert_eq!(anteroom.metric(r#"exits_total{cause="oom_killed"}"#).await, 1.);
}

#[tokio::test]
async fn a_restart_that_no_probe_has_noticed_is_published_once_and_fails_nothing() {
    let (mut cluster, app) = (Cluster::start().await, App::start());
    let anteroom = cluster.sidecar(app.port, "").ready().await;
    cluster.list(running()).await;
    let (mut watch, exit) = (cluster.watch().await, ended("Error", 1, 0));
    watch.send("MODIFIED", pod(exit.clone())).await;
    assert_eq!(cluster.event().await["reason"], "ExitCode1");
    watch.send("MODIFIED", pod(json!({"state": {"running": {}}, "lastState": exit["state"], "restartCount": 1}))).await;
    anteroom.until_metric("restarts_total", 1).await;
    let status = anteroom.status().await;
    assert_eq!((&status["conditions"][0]["status"], &status["lastExit"]["container"]), (&json!("True"), &json!("app")));
    assert!(anteroom.metric("exits_total").await == 1. && cluster.api.is_untouched());
}

#[tokio::test]
async fn requests_are_refused_at_once_when_waiting_would_be_in_vain() {
    for (was_ready, restarts) in [(false, 0), (true, 5)] {
        let (mut cluster, port) = (Cluster::start().await, free_port());
        let app = was_ready.then(|| App::on(port));
        let anteroom = cluster.sidecar(port, "--hold-timeout 2m").start().await;
        if let Some(app) = app {
            anteroom.until_condition("Ready", "True").await;
            app.kill().await;
        }
        let held = anteroom.begin("/");
        anteroom.until_metric("queue_length", 1).await;
        cluster.list(ended("Error", 1, restarts)).await;
        assert_eq!(held.await.unwrap().said(), "503 the app has failed: ExitCode1\n");
    }
}

#[tokio::test]
async fn api_trouble_is_retried_with_a_fresh_token_and_is_never_the_apps() {
    let (mut cluster, app) = (Cluster::start().await, App::start());
    let anteroom = cluster.sidecar(app.port, "--pod-watch on").ready().await;
    for (token, status) in [("first", 429), ("second", 500)] {
        let seen = cluster.api.next().await;
        assert_eq!(seen.header("authorization").unwrap(), format!("Bearer {token}"));
        anteroom.write("token", "second");
        seen.answer(status, "");
    }
    cluster.list(running()).await;
    cluster.watch().await.send("ERROR", json!({"code": 410})).await;
    cluster.list(running()).await;
    let mut endless = cluster.watch().await;
    until("an endless line to be refused", async || endless.0.send_data(vec![b' '; 1 << 20].into()).await.is_err())
        .await;
    cluster.list(running()).await;
    assert_eq!(anteroom.condition("ContainerHealthy").await["status"], "True");
    assert_eq!(anteroom.log().matches("cannot watch the Pod").count(), 1);
}

#[tokio::test]
async fn what_only_a_person_can_fix_is_reported_with_the_fix() {
    let (mut cluster, stranger, app) = (Cluster::start().await, Cluster::start().await, App::start());
    let start = async |setup: Setup| setup.args(&["--pod-watch", "on"]).ready().await;
    let forbidden = start(cluster.sidecar(app.port, "")).await;
    cluster.api.next().await.answer(403, "");
    forbidden.until_logged("may not list and watch pods in namespace default").await;

    start(cluster.sidecar(app.port, "").file("ca.crt", &stranger.authority))
        .await
        .until_logged("kube-root-ca.crt")
        .await;
    start(cluster.sidecar(app.port, "").env("ANTEROOM_SERVICE_ACCOUNT_DIR", "none"))
        .await
        .until_logged("automountServiceAccountToken")
        .await;
    assert!(cluster.api.is_untouched());
}

#[tokio::test]
async fn a_pod_without_the_right_hears_of_it_only_when_a_reason_is_missed() {
    let (mut cluster, app) = (Cluster::start().await, App::start());
    let anteroom = cluster.sidecar(app.port, "--log-level debug").ready().await;
    cluster.api.next().await.answer(403, "");
    anteroom.until_logged("cannot watch the Pod: the service account may not").await;
    assert!(!anteroom.log().contains("WARNING"));
    let (_port, _held) = (app.kill().await, anteroom.begin("/"));
    anteroom.until_logged("so exits have no reason").await;
    assert!(cluster.api.is_untouched());
}

#[tokio::test]
async fn an_exit_while_the_pod_is_deleted_is_no_failure() {
    let (mut cluster, port) = (Cluster::start().await, free_port());
    let anteroom = cluster.sidecar(port, "--pod-watch on").start().await;
    cluster.list(running()).await;
    let mut deleted = pod(ended("Error", 143, 0));
    deleted["metadata"]["deletionTimestamp"] = "2026-01-05T10:00:00Z".into();
    cluster.watch().await.send("MODIFIED", deleted).await;
    cluster.watch().await;
    assert_eq!((anteroom.metric("exits_total").await, &anteroom.status().await["lastExit"]), (0., &Value::Null));
}
