//! What `run` believes of where a request came from.

#[cfg(target_os = "linux")]
use crate::support::*;

pub const CLAIMS: [(&str, &str); 8] = [
    ("x-forwarded-for", "6.6.6.6, 203.0.113.7"),
    ("x-forwarded-host", "shop.test"),
    ("x-forwarded-proto", "wss"),
    ("x-forwarded-prefix", "/shop"),
    ("forwarded", "for=203.0.113.7"),
    ("x-real-ip", "203.0.113.7"),
    ("x_forwarded_for", "203.0.113.7"),
    ("true-client-ip", "203.0.113.7"),
];

/// Every header but `Host`, sorted.
pub fn lines(headers: &http::HeaderMap) -> Vec<String> {
    let others = headers.iter().filter(|(name, _)| *name != "host");
    let mut lines: Vec<_> = others.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
    lines.sort();
    lines
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn claims_are_believed_only_from_a_trusted_proxy_and_the_log_has_the_real_client() {
    let mut app = App::start();
    for (flags, is_trusted) in [
        ("", true),
        ("--trusted-proxy none", false),
        ("--trusted-proxy 127.0.0.1", false),
        ("--trusted-proxy 10.0.0.0/8 --trusted-proxy 127.0.0.8/30", true),
        ("--trusted-proxy ::1,127.0.0.9", true),
    ] {
        let anteroom = Setup::upstream(app.port, &format!("--access-log json {flags}")).ready().await;
        for version in VERSIONS {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 9], 0).into()).unwrap();
            let mut client = Client::over(socket.connect(anteroom.address).await.unwrap(), version).await.unwrap();
            let got = tokio::spawn(async move { client.fetch(get("/", &CLAIMS)).await });
            let seen = app.next().await;
            let mut expected =
                ["forwarded: for=127.0.0.9;proto=http", "x-forwarded-for: 127.0.0.9", "x-forwarded-proto: http"]
                    .map(String::from)
                    .to_vec();
            if is_trusted {
                let mut passed_on = CLAIMS;
                passed_on[0].1 = "6.6.6.6, 203.0.113.7, 127.0.0.9";
                expected = lines(get("/", &passed_on).headers());
            }
            assert_eq!(lines(seen.request.headers()), expected, "{flags}");
            seen.answer(200, "");
            got.await.unwrap();
        }
        let client = format!(r#""client":"{}""#, if is_trusted { "203.0.113.7" } else { "127.0.0.9" });
        until(&client, async || anteroom.read("stdout.log").matches(&client).count() == 2).await;
    }
}
