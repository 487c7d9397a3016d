use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::soon;

/// Either end of a connection, byte by byte.
pub struct Raw(pub TcpStream);

impl Raw {
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub async fn write(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// Everything up to and including `end`.
    pub async fn through(&mut self, end: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(end.as_bytes()) {
            let byte = soon(end, self.0.read_u8()).await;
            seen.push(
                byte.unwrap_or_else(|error| {
                    panic!("{error} before {end:?}, after {:?}", String::from_utf8_lossy(&seen))
                }),
            );
        }
        String::from_utf8_lossy(&seen).into()
    }

    pub async fn head(&mut self) -> String {
        self.through("\r\n\r\n").await
    }

    /// What is left, and whether the connection then closed or was reset.
    pub async fn rest(&mut self) -> (String, io::Result<()>) {
        let mut rest = Vec::new();
        let end = soon("the connection to end", self.0.read_to_end(&mut rest)).await;
        (String::from_utf8_lossy(&rest).into(), end.map(drop))
    }
}
