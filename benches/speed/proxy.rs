//! The proxy beside a direct connection, against a server on the loopback.

use crate::contest::{Contest, median, myself, printed, qharden};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

const PIECE: usize = 256 << 10;

fn serve(mut stream: TcpStream) -> std::io::Result<()> {
    let (mut lines, zeros) =
        (BufReader::new(stream.try_clone()?).lines().map_while(Result::ok), vec![0; PIECE]);
    stream.set_nodelay(true)?;
    while let Some(first) = lines.next() {
        let bytes: usize = first.split([' ', '/']).nth(2).and_then(|word| word.parse().ok()).unwrap_or(0);
        lines.find(String::is_empty);
        stream.write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {bytes}\r\n\r\n").as_bytes())?;
        (0..bytes / PIECE).try_for_each(|_| stream.write_all(&zeros))?;
    }
    Ok(())
}

/// Prints the microseconds of a request on a new connection, or for a body of `bytes` the MiB a second.
pub fn client(route: &str, address: &str, bytes: usize) {
    let proxy = std::env::var("http_proxy").map(|url| url.replace("http://", ""));
    let mut buffer = vec![0; PIECE];
    let fetch = |_| {
        let start = Instant::now();
        let mut stream = BufReader::new(TcpStream::connect(proxy.as_deref().unwrap_or(address)).unwrap());
        let mut ask = |line: String| {
            stream
                .get_mut()
                .write_all(format!("{line} HTTP/1.1\r\nHost: {address}\r\n\r\n").as_bytes())
                .unwrap();
            let head =
                Vec::from_iter((&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
            assert!(head[0].contains(" 200 "), "{head:?}");
        };
        (route == "tunnel").then(|| ask(format!("CONNECT {address}")));
        ask(if route == "http" { format!("GET http://{address}/{bytes}") } else { format!("GET /{bytes}") });
        let mut body = stream.take(bytes as u64);
        while body.read(&mut buffer).unwrap() > 0 {}
        assert_eq!(body.limit(), 0);
        let seconds = start.elapsed().as_secs_f64();
        if bytes == 0 { seconds * 1e6 } else { (bytes >> 20) as f64 / seconds }
    };
    println!("{}", median(Vec::from_iter((0..if bytes == 0 { 300 } else { 1 }).map(fetch))));
}

pub fn measure() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(serve(stream))));
    for (title, unit, bytes) in
        [("a request on a new connection", "µs", 0), ("a download of 1 GiB", "MiB/s", 1 << 30)]
    {
        let client = |route| myself(&format!("as-client {route} {address} {bytes}"));
        let proxied = |route| {
            (route, [qharden(&format!("run --allow {address} --traffic 2GiB --")), client(route)].concat())
        };
        let contestants = [("direct", client("direct")), proxied("http"), proxied("tunnel")];
        Contest { title, unit, rounds: 9, against: &["direct"] }.run(&contestants, printed);
    }
}
