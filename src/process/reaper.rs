//! The one place that waits for children. It reaps adopted orphans too, so it also does the duty of PID 1.

use std::{collections::HashMap, io, process::Command};

use parking_lot::Mutex;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

#[derive(Default)]
pub struct Reaper {
    awaited: Mutex<HashMap<Pid, oneshot::Sender<WaitStatus>>>,
}

impl Reaper {
    pub fn start() -> io::Result<&'static Self> {
        if let Err(error) = crate::platform::adopt_orphans() {
            tracing::debug!("cannot adopt orphans, so they are looked for among all processes: {error}");
        }
        let mut exits = signal(SignalKind::child())?;
        let reaper = crate::forever(Self::default());
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                // The lock may be held by a start, which waits for the disk.
                crate::unblock(|| reaper.reap()).await;
            }
        });
        Ok(reaper)
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<(Pid, oneshot::Receiver<WaitStatus>)> {
        // Held throughout: std itself waits for a child whose exec fails, and a quick exit must find its entry.
        let mut awaited = self.awaited.lock();
        let pid = Pid::from_child(&command.spawn()?);
        let (report, status) = oneshot::channel();
        awaited.insert(pid, report);
        Ok((pid, status))
    }

    pub fn reap(&self) {
        let mut awaited = self.awaited.lock();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(report) = awaited.remove(&pid)
                && report.send(status).is_err()
            {
                tracing::debug!("nobody waits for the exit of process {pid} any more");
            }
        }
    }

    /// For a child that we started.
    pub fn is_running(&self, pid: Pid) -> bool {
        self.awaited.lock().contains_key(&pid)
    }
}
