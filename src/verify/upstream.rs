//! A web server on the host's loopback, for the proxy to reach or not.

use qharden_proxy::http::{self, Framing, Head};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(super) const GREETING: &str = "the fixture answers";

/// It ends when it is dropped.
pub(super) struct Upstream {
    pub(super) address: SocketAddr,
    listener: TcpListener,
    /// The first bytes of each connection.
    heard: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Upstream {
    /// It answers with this status, and with the request's own head as the body.
    pub(super) fn start(status: String) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let upstream =
            Self { address: listener.local_addr()?, listener: listener.try_clone()?, heard: Arc::default() };
        let heard = Arc::clone(&upstream.heard);
        let answer = move |stream: TcpStream| -> io::Result<()> {
            stream.set_read_timeout(Some(Duration::from_secs(30)))?;
            let mut from = BufReader::with_capacity(128 << 10, &stream);
            let first = from.fill_buf().map(<[u8]>::to_vec).unwrap_or_default();
            heard.lock().expect("no fixture panics").push(first);
            let Some(request) = Head::request(&mut from)? else { return Ok(()) };
            http::read_body(&mut from, request.framing(Framing::Nothing)?, &mut |_| Ok(()))?;
            let body = [request.write_request("/", "", Framing::Nothing), GREETING.into()].concat();
            let head =
                format!("HTTP/1.1 {status}\r\nX: {GREETING}\r\nContent-Length: {}\r\n\r\n", body.len());
            (&stream).write_all(&[head.into(), body].concat())
        };
        std::thread::Builder::new()
            .spawn(move || listener.incoming().map_while(Result::ok).for_each(|stream| _ = answer(stream)))?;
        Ok(upstream)
    }

    pub(super) fn plain() -> io::Result<Self> {
        Self::start("200 OK".to_owned())
    }

    /// Whether a connection began with bytes that hold `text`. Every connection holds the empty one.
    pub(super) fn has_heard(&self, text: &str) -> bool {
        self.heard
            .lock()
            .expect("no fixture panics")
            .iter()
            .any(|first| memchr::memmem::find(first, text.as_bytes()).is_some())
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        let _ = nix::sys::socket::shutdown(self.listener.as_raw_fd(), nix::sys::socket::Shutdown::Both);
    }
}
