//! The signals that end anteroom.

use std::io;

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::platform::ignores_signal;

pub struct StopSignals(Vec<(SignalKind, Signal)>);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        let hangup = (!ignores_signal(libc::SIGHUP)).then(SignalKind::hangup);
        let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()].into_iter().chain(hangup);
        kinds.map(|kind| Ok((kind, signal(kind)?))).collect::<io::Result<_>>().map(Self)
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> SignalKind {
        let (_, index, _) = select_all(self.0.iter_mut().map(|(_, signal)| Box::pin(signal.recv()))).await;
        self.0[index].0
    }
}
