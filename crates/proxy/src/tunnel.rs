//! TLS through CONNECT. The proxy reads the name in the first message, and nothing after it.

use super::http::invalid;
use super::meter::Seat;
use super::wire::Wire;
use std::io::{self, BufRead};
use std::net::Shutdown;
use std::sync::Arc;

pub(super) const HANDSHAKE: u8 = 22;
/// The fatal alert `access_denied`.
pub(super) const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
const LONGEST_HELLO: usize = 64 << 10;

/// All the bytes that were read, and the name that the client asks for in them.
pub fn read_hello(from: &mut impl BufRead) -> io::Result<(Vec<u8>, Option<String>)> {
    let (mut acceptor, mut seen) = (rustls::server::Acceptor::default(), Vec::new());
    while seen.len() < LONGEST_HELLO {
        let arrived = from.fill_buf()?;
        let length = acceptor.read_tls(&mut &*arrived).map_err(invalid)?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        seen.extend_from_slice(&arrived[..length]);
        from.consume(length);
        if let Some(accepted) = acceptor.accept().map_err(|(cause, _)| invalid(cause))? {
            return Ok((seen, accepted.client_hello().server_name().map(str::to_owned)));
        }
    }
    Err(invalid("its TLS hello is longer than 64KiB"))
}

/// What a client that wants `name` sends first.
pub fn hello_for(name: &'static str) -> io::Result<Vec<u8>> {
    let config = super::trust::client(rustls::RootCertStore::empty()).map_err(invalid)?;
    let mut client =
        rustls::ClientConnection::new(config, name.try_into().map_err(invalid)?).map_err(invalid)?;
    let mut hello = Vec::new();
    client.write_tls(&mut hello).map(|_| hello)
}

/// Passes bytes both ways until both have ended.
pub(super) fn relay(seat: &Arc<Seat>, client: &mut Wire, mut upstream: Wire) -> io::Result<()> {
    fn one_way(from: &mut Wire, to: super::wire::Socket) {
        let how = if from.pump(to.clone(), u64::MAX).is_ok() { Shutdown::Write } else { Shutdown::Both };
        let _ = to.stream.shutdown(how);
    }
    let (seat, inward, outward) = (Arc::clone(seat), client.socket().clone(), upstream.socket().clone());
    super::meter::detach(move || {
        one_way(&mut upstream, inward);
        drop(seat);
    })?;
    one_way(client, outward);
    Ok(())
}
