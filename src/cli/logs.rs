//! `anteroom logs`, and printing the app's output.

use std::{
    io::{IsTerminal, Write, stdout},
    process::ExitCode,
};

use anstream::adapter::StripBytes;
use http::{Method, StatusCode};
use http_body_util::BodyExt;

use super::remote::{self, Remote, Target};
use crate::{admin::LogsQuery, telemetry::logs};

/// Prints it with its colours only on a terminal.
#[derive(Default)]
pub struct AppOutput {
    /// An escape sequence can be cut in two.
    colours: StripBytes,
    is_mid_line: bool,
    has_no_reader: bool,
}

impl AppOutput {
    pub fn print(&mut self, piece: &[u8]) {
        let plain: Vec<u8> = self.colours.strip_next(piece).flatten().copied().collect();
        self.is_mid_line = plain.last().map_or(self.is_mid_line, |&last| last != b'\n');
        let mut stdout = stdout();
        let written = stdout.write_all(if stdout.is_terminal() { piece } else { &plain });
        self.has_no_reader = written.and_then(|()| stdout.flush()).is_err();
    }

    pub fn end_line(&mut self) {
        if self.is_mid_line {
            self.print(b"\n");
        }
    }
}

pub async fn logs(target: Target, query: LogsQuery) -> anyhow::Result<ExitCode> {
    let port = target.find().await?;
    let remote = Remote::socket_in(&port.status().await?.0).await.unwrap_or(port);
    let response = remote.call(Method::GET, &query.path(), "".into()).await?;
    if response.status() != StatusCode::OK {
        logs::fatal(&format!("{:.200}", remote::read(response).await?.trim()));
        return Ok(ExitCode::FAILURE);
    }
    let mut body = response.into_body();
    let mut output = AppOutput::default();
    // The body of `--follow` breaks off when anteroom exits.
    while !output.has_no_reader
        && let Some(Ok(frame)) = body.frame().await
    {
        output.print(&frame.into_data().unwrap_or_default());
    }
    output.end_line();
    Ok(ExitCode::SUCCESS)
}
