//! The kernel's tables of TCP sockets.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use super::Process;

const TABLES: [&str; 2] = ["/proc/self/net/tcp", "/proc/self/net/tcp6"];
const ESTABLISHED: u8 = 0x01;
const LISTEN: u8 = 0x0A;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    pub inode: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    inode: u64,
}

fn entries(table: &str) -> impl Iterator<Item = Entry> + use<> {
    let lines = File::open(table).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(Result::ok).filter_map(|line| parse_socket(&line))
}

/// The listeners that these very processes hold.
pub fn listeners(processes: &[Process]) -> Vec<Listener> {
    let inodes: HashSet<u64> = processes.iter().flat_map(Process::socket_inodes).collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    // Listeners come first, and the rest of the table can be long.
    let listening = TABLES.iter().flat_map(|table| entries(table).take_while(|entry| entry.state == LISTEN));
    let owned = listening.filter(|entry| inodes.contains(&entry.inode));
    owned.map(|entry| Listener { address: entry.local, inode: entry.inode }).collect()
}

/// Whether the server has accepted our connection. One that is still in its backlog has no inode yet.
pub fn is_accepted(server_port: u16, our_port: u16) -> Option<bool> {
    let is_ours =
        |entry: &Entry| (entry.state, entry.local.port(), entry.remote.port()) == (ESTABLISHED, server_port, our_port);
    TABLES.iter().flat_map(|table| entries(table)).find(is_ours).map(|entry| entry.inode != 0)
}

pub fn parse_socket(line: &str) -> Option<Entry> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote) = (parse_address(fields.next()?)?, parse_address(fields.next()?)?);
    let state = u8::from_str_radix(fields.next()?, 16).ok()?;
    Some(Entry { local, remote, state, inode: fields.nth(5)?.parse().ok()? })
}

/// The address is printed as 32-bit words, each in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let words = hex::decode(words).ok()?;
    let bytes: Vec<u8> = words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let ip = match <[u8; 4]>::try_from(&*bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_real_listener_and_its_backlog_are_read_back() {
        let us = Process { pid: rustix::process::getpid(), group: 0, session: 0 };
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let address = listener.local_addr().unwrap();
            assert!(listeners(&[us]).iter().any(|found| found.address == address));
            let client = TcpStream::connect(address).unwrap();
            let ports = (address.port(), client.local_addr().unwrap().port());
            assert_eq!(is_accepted(ports.0, ports.1), Some(false));
            let _accepted = listener.accept().unwrap();
            assert_eq!(is_accepted(ports.0, ports.1), Some(true));
        }
    }
}
