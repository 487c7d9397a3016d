//! Whether anteroom is a machine's or a container's service, as against something that a user started for one project.

use rustix::process::{Pid, getpid, getppid};

use crate::{config::is_units_own_process, platform, process::is_shell};

/// The programs that containers put in front of an entrypoint, to reap orphans.
const CONTAINER_INITS: &[&str] = &["catatonit", "docker-init", "podman-init", "tini", "tini-static"];

/// Ask at the start, before the parent can have exited.
pub fn is_service() -> bool {
    is_systemd_service() || is_entrypoint()
}

/// Everything below a unit inherits its variables, a desktop's terminals and a CI runner's jobs included. So they count
/// only where systemd does not name the unit's process.
fn is_systemd_service() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    is_units_own_process()
        .unwrap_or_else(|| is_set("NOTIFY_SOCKET") || (is_set("INVOCATION_ID") && getppid() == Some(Pid::INIT)))
}

fn is_entrypoint() -> bool {
    let below_init = || {
        let us = platform::process(getpid()).filter(|us| us.parent == Some(Pid::INIT))?;
        let init = platform::process(Pid::INIT)?;
        Some(wraps_an_entrypoint(&init.arguments(), us.session == init.session))
    };
    getpid().is_init() || below_init().unwrap_or(false)
}

/// An orphan of `docker exec` has init for its parent too, but is in another session. A shell with no script is
/// somebody's prompt.
fn wraps_an_entrypoint(init: &[String], shares_session: bool) -> bool {
    let Some((program, arguments)) = init.split_first() else { return false };
    let has_script = arguments.iter().any(|argument| !argument.starts_with('-'));
    match program.rsplit('/').next().unwrap_or_default() {
        // dumb-init gives its child a new session.
        "dumb-init" => true,
        name => shares_session && (CONTAINER_INITS.contains(&name) || (is_shell(name) && has_script)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_containers_init_or_a_script_wraps_an_entrypoint() {
        for (init, shares_session, expected) in [
            ("/sbin/docker-init -- anteroom run", true, true),
            ("/sbin/docker-init -- sleep infinity", false, false),
            ("dumb-init anteroom run", false, true),
            ("/bin/sh -c anteroom", true, true),
            ("bash /entrypoint.sh", true, true),
            ("bash -l", true, false),
            ("/sbin/init splash", true, false),
        ] {
            let words: Vec<_> = init.split(' ').map(String::from).collect();
            assert_eq!(wraps_an_entrypoint(&words, shares_session), expected, "{init}");
        }
    }
}
