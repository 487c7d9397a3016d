use std::io::{ErrorKind::ConnectionReset, Read};

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// A socket whose next write will be posted, and its peer.
async fn asked() -> (Socket, TcpStream) {
    tokio::spawn(crate::net::send_in_batches());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let mut socket = Socket::new(listener.accept().await.unwrap().0);
    socket.stream().set_nodelay(true).unwrap();
    peer.write_all(b"?").await.unwrap();
    socket.read_u8().await.unwrap();
    (socket, peer)
}

/// Without giving the outbox a turn.
fn write_now(socket: &mut Socket, bytes: &[u8]) {
    socket.write_all(bytes).now_or_never().unwrap().unwrap();
}

fn arrived(peer: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = (&*SockRef::from(peer)).read_to_end(&mut bytes);
    bytes
}

/// Fills the kernel's buffers behind the socket's back, and returns how much they took.
fn fill(socket: &Socket) -> usize {
    let socket = SockRef::from(socket.stream());
    // A fixed size keeps the kernel from making more room.
    socket.set_send_buffer_size(4096).unwrap();
    std::iter::from_fn(|| socket.send(&[0; 64 * 1024]).ok()).sum()
}

#[tokio::test]
async fn a_posted_write_goes_out_by_itself_once_its_task_yields() {
    let (mut socket, mut peer) = asked().await;
    write_now(&mut socket, b"!");
    assert_eq!(arrived(&peer), b"");
    assert_eq!(peer.read_u8().await.unwrap(), b'!');
}

#[tokio::test]
async fn nothing_overtakes_a_posted_write() {
    let (mut socket, mut peer) = asked().await;
    socket.stream().writable().await.unwrap();
    write_now(&mut socket, b"first ");
    write_now(&mut socket, b"second ");
    peer.write_all(b"?").await.unwrap();
    socket.read_u8().await.unwrap();
    write_now(&mut socket, b"third");
    socket.shutdown().now_or_never().unwrap().unwrap();
    let mut text = String::new();
    peer.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "first second third");
}

#[tokio::test]
async fn a_dropped_socket_needs_no_further_turn_of_the_runtime() {
    let (mut socket, peer) = asked().await;
    write_now(&mut socket, b"last words");
    drop(socket);
    let mut peer = peer.into_std().unwrap();
    peer.set_nonblocking(false).unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    assert_eq!(io::read_to_string(&mut peer).unwrap(), "last words");
}

#[tokio::test]
async fn a_posted_write_waits_for_room_whatever_its_writer_does_next() {
    for next in ["", "drop", "more"] {
        let (mut socket, mut peer) = asked().await;
        let filled = fill(&socket);
        write_now(&mut socket, b"posted");
        assert_eq!(socket.shared.settle().unwrap_err().kind(), WouldBlock);
        let mut socket = Some(socket).filter(|_| next != "drop");
        let more = if next == "more" { next } else { "" };
        let writing = async {
            if let Some(socket) = &mut socket {
                socket.write_all(more.as_bytes()).await.unwrap();
            }
        };
        let mut bytes = vec![0; filled + "posted".len() + more.len()];
        tokio::join!(writing, peer.read_exact(&mut bytes)).1.unwrap();
        assert_eq!(bytes[filled..], *format!("posted{more}").as_bytes());
    }
}

#[tokio::test]
async fn a_peer_that_never_reads_cannot_keep_a_dropped_socket_open() {
    let (mut socket, _peer) = asked().await;
    fill(&socket);
    write_now(&mut socket, b"posted");
    let shared = Arc::downgrade(&socket.shared);
    drop(socket);
    assert!(shared.upgrade().is_some());
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert!(shared.upgrade().is_none());
}

#[tokio::test]
async fn a_reset_that_a_posted_write_runs_into_is_no_clean_end() {
    let (mut socket, peer) = asked().await;
    Socket::new(peer).reset_on_close();
    socket.hung_up().await;
    write_now(&mut socket, b"too late");
    tokio::task::yield_now().await;
    assert_eq!(socket.read(&mut [0]).await.unwrap_err().kind(), ConnectionReset);
    assert_eq!(socket.write(b"more").await.unwrap_err().kind(), ConnectionReset);
}

#[tokio::test]
async fn a_socket_that_fills_twice_gets_one_task_to_settle_it() {
    let (socket, peer) = asked().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    for _ in 0..2 {
        // The kernel may find room again for a few bytes, so this goes on until a write is left over.
        while socket.shared.settle().is_ok() {
            fill(&socket);
            socket.shared.post(&[IoSlice::new(b"posted")]).unwrap();
        }
        while socket.shared.settle().is_err() {
            arrived(&peer);
        }
    }
    assert_eq!(tasks(), before + 1);
}

#[tokio::test]
async fn a_socket_is_settled_only_when_the_kernel_has_its_last_write() {
    let (mut socket, mut peer) = asked().await;
    let mut bytes = vec![0; fill(&socket) + "posted".len()];
    write_now(&mut socket, b"posted");
    assert!(socket.settled().now_or_never().is_none());
    tokio::join!(socket.settled(), peer.read_exact(&mut bytes)).1.unwrap();
    assert!(bytes.ends_with(b"posted"));
}

#[tokio::test]
async fn a_close_is_seen_and_a_write_is_sent_without_a_turn_of_the_runtime() {
    let (mut socket, peer) = asked().await;
    socket.stream().writable().await.unwrap();
    socket.write_next_at_once();
    write_now(&mut socket, b"once");
    let mut peer = peer.into_std().unwrap();
    peer.set_nonblocking(false).unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    peer.read_exact(&mut [0; 4]).unwrap();
    assert!(socket.is_quiet());
    drop(peer);
    assert!((0..10_000_000).any(|_| !socket.is_quiet()));
}

#[tokio::test]
async fn a_socket_is_blocked_from_a_write_that_waits_to_one_that_does_not() {
    let (mut socket, mut peer) = asked().await;
    let watcher = socket.clone();
    let mut bytes = vec![0; fill(&socket) + (1 << 20)];
    assert!(!watcher.is_blocked());
    let mut writing = std::pin::pin!(socket.write_all(&[1; 1 << 20]));
    assert!(writing.as_mut().now_or_never().is_none());
    assert!(watcher.is_blocked());
    tokio::try_join!(writing, peer.read_exact(&mut bytes)).unwrap();
    assert!(!watcher.is_blocked());
}
