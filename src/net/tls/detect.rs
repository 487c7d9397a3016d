//! Finding out whether a port that gave no answer to plain HTTP speaks TLS.
//!
//! Most TLS servers close such a connection without a word, just as an app that crashes does. Only a handshake tells them
//! apart.

use std::{sync::Arc, time::Duration};

use rustls::{ClientConnection, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::net::DialError;

/// A plain server may wait for the end of what it takes for a request line.
const TIMEOUT: Duration = Duration::from_secs(1);
/// An app that keeps failing is not sent a handshake for each request.
const VALIDITY: Duration = Duration::from_secs(10);

/// The last finding about one port.
#[derive(Default)]
pub struct Detector(Mutex<Option<(Instant, bool)>>);

impl Detector {
    /// The port has answered in plain text.
    pub fn note_plain(&self) {
        // A check that is under way will find the same.
        if let Ok(mut finding) = self.0.try_lock() {
            *finding = Some((Instant::now(), false));
        }
    }

    pub async fn speaks_tls(&self, connecting: impl Future<Output = Result<TcpStream, DialError>>) -> bool {
        let mut finding = self.0.lock().await;
        if let Some((_, speaks_tls)) = finding.filter(|(at, _)| at.elapsed() < VALIDITY) {
            return speaks_tls;
        }
        let asking = timeout(TIMEOUT, async { answer_to_hello(connecting.await?).await });
        let speaks_tls = match asking.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(answer) => is_record(&answer),
            Err(error) => {
                tracing::debug!("the app gave no answer to a TLS handshake either: {error:#}");
                false
            }
        };
        *finding = Some((Instant::now(), speaks_tls));
        speaks_tls
    }
}

/// Whether the bytes begin as a server's first record does: an alert or a handshake, and then the major version.
pub fn is_record(bytes: &[u8]) -> bool {
    matches!(bytes, [0x15 | 0x16, 0x03, ..])
}

async fn answer_to_hello(mut stream: TcpStream) -> anyhow::Result<[u8; 2]> {
    let mut hello = Vec::new();
    let mut answer = [0; 2];
    ClientConnection::new(Arc::clone(super::unverified()), ServerName::try_from("localhost")?)?
        .write_tls(&mut hello)?;
    stream.write_all(&hello).await?;
    stream.read_exact(&mut answer).await?;
    Ok(answer)
}
