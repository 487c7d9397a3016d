//! Linux: `/proc`, cgroups and `prctl`.

mod cgroup;
mod owner;
mod processes;
mod sockets;

pub use cgroup::{OomCounter, memory_limit};
pub use owner::client_user;
pub use processes::{adopt_orphans, descendants, ignores_signal, process, processes, set_process_name};
pub use sockets::{
    REFUSED_SOCKETS_ARE_REUSABLE, has_peer_closed, hung_up, is_accepted, listeners, listening_addresses, tcp_socket,
    unacknowledged_bytes,
};
