//! Linux: `/proc`, cgroups and `prctl`.

mod cgroup;
mod processes;
mod sock_diag;
mod socket_table;
mod sockets;

pub use cgroup::{OomCounter, memory_limit};
pub use processes::{adopt_orphans, descendants, ignores_signal, process, processes, set_process_name};
pub use socket_table::{client_user, is_accepted, listeners, listening_addresses};
pub use sockets::{REFUSED_SOCKETS_ARE_REUSABLE, has_peer_closed, hung_up, tcp_socket, unacknowledged_bytes};
