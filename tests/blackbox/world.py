"""Runs a command in a small internet of its own: a network namespace with a resolver and web servers.

Usage: world.py COMMAND... Each connection, request and lookup is a line of seen.txt.
"""

import base64
import contextlib
import http.server
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import urllib.parse

# The first two must count as public, which documentation addresses do not. They are given to this namespace's
# own loopback device, and it has no route out.
GOOD, FORBIDDEN, INNER = "192.175.48.1", "192.175.48.2", "127.0.0.9"
EXAMPLE = "192.0.2.1"
NAMES = {"good.test": GOOD, "a.wild.test": GOOD, "misnamed.test": GOOD, "other.test": FORBIDDEN}
NAMES |= {"inner.wild.test": INNER, "index.test": "127.0.0.8", "example.wild.test": EXAMPLE}
# Hidden, so that pip and npm have only the settings that a test gives them.
HOSTS_SETTINGS = "/etc/pip.conf /etc/xdg/pip/pip.conf /usr/pip.conf /etc/npmrc /usr/etc/npmrc"
seen = []


def shell(line):
    subprocess.run(line, shell=True, check=True, stderr=subprocess.DEVNULL)


def resolve(server):
    while True:
        query, client = server.recvfrom(512)
        end = query.index(0, 12)
        name = "".join(chr(byte) if byte > 44 else "." for byte in query[13:end]).lower()
        address = NAMES.get(name)
        if name == "fickle.wild.test":
            address = INNER if f"lookup {name}" in seen else GOOD
        is_answered = query[end + 2] == 1 and address
        seen.extend([f"lookup {name}"] * (query[end + 2] == 1))
        answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address) if is_answered else b""
        head = query[:2] + bytes([0x81, 0x80 if address else 0x83, 0, 1, 0, bool(answer), 0, 0, 0, 0])
        server.sendto(head + query[12 : end + 5] + answer, client)


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        key = self.headers["Authorization"]
        seen.append(f"{self.command} {self.headers['Host']}{self.path} {key}")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        match self.path.removeprefix("/v1").split("/")[1:]:
            case ["private", *_] if key != "Basic " + base64.b64encode(b"me:index-password").decode():
                self.answer(401, **{"WWW-Authenticate": "Basic"})
            case ["private" | "public", *rest]:
                self.path, self.directory = "/".join(["", *rest]), "served"
                super().do_GET()
            case ["to", scheme, host]:
                self.answer(302, Location=f"{scheme}://{host}/")
            case ["moved", place]:
                self.answer(302, Location=urllib.parse.unquote(place))
            case ["raw", answer]:
                self.wfile.write(bytes.fromhex(answer).replace(b"KEY", str(key).encode()))
            case ["head"]:
                self.answer(200, f"{self.requestline}\n{self.headers}".encode() + body)
            case ["bytes", count]:
                self.answer(200, bytes(int(count)))
            case ["echo"]:
                self.answer(401, f"wrong key: {key}".encode(), Echo=key, Ranged=str(self.headers["Range"]))
            case ["stall"]:
                threading.Event().wait(60)
            case ["go-on"]:
                go_on.set()
                self.answer(200)
            case ["chat", "completions"]:
                self.stream(json.loads(body)["model"])
            case _:
                self.answer(200, b"hello")

    def stream(self, model):
        """The second word is sent only once the client has had the first."""
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        for word in ("one", "two", None):
            chunk = {"model": model, "choices": [{"index": 0, "delta": {"content": word}}]}
            event = f"data: {json.dumps(chunk) if word else '[DONE]'}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            if not go_on.wait(20):
                return
        self.wfile.write(b"0\r\n\r\n")

    def do_POST(self):
        self.do_GET()

    def do_DELETE(self):
        self.do_GET()

    def do_OPTIONS(self):
        seen.append(f"OPTIONS {self.path} {self.headers['Max-Forwards']}")
        self.answer(200)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def server_bind(self):
        self.socket.bind(self.server_address)

    def finish_request(self, request, client):
        seen.append("connection {}:{}".format(*self.server_address))
        with contextlib.suppress(OSError):
            Handler(
                tls.wrap_socket(request, True) if self.server_address[1] == 443 else request, client, self
            )


if "WORLD" not in os.environ:
    unshare = ["unshare", "-nm" if os.geteuid() == 0 else "-rnm"]
    os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], {**os.environ, "WORLD": "1"})

new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
shell(f"""set -e; PATH=$PATH:/usr/sbin
ip link set lo up; ip address add {GOOD} dev lo; ip address add {FORBIDDEN} dev lo
ip address add {EXAMPLE} dev lo
echo nameserver 127.0.0.53 > resolv.conf; mount --bind resolv.conf /etc/resolv.conf
for file in {HOSTS_SETTINGS}; do if [ -f $file ]; then mount --bind /dev/null $file; fi; done
{new} -keyout ca.key -out ca.pem -subj /CN=authority -addext keyUsage=keyCertSign
{new} -keyout site.key -out site.pem -subj /CN=site -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false \
    -addext subjectAltName=DNS:good.test,DNS:other.test,DNS:index.test,DNS:*.wild.test""")
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("site.pem", "site.key")
go_on = threading.Event()
for address in (GOOD, FORBIDDEN, INNER, EXAMPLE, NAMES["index.test"]):
    for port in (80, 81, 443):
        threading.Thread(target=Server((address, port), Handler).serve_forever, daemon=True).start()
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind(("127.0.0.53", 53))
threading.Thread(target=resolve, args=[resolver], daemon=True).start()
code = subprocess.run(sys.argv[1:], check=False).returncode
with open("seen.txt", "w") as file:
    print(*seen, sep="\n", file=file)
os._exit(code)
