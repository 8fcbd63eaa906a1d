//! Correct programs run, and are refused nothing that would be reported.

use crate::fixture::{Fixture, PYTHON, Ran};

crate::cases![
    python_concurrency_and_loopback,
    python_standard_library,
    pools_are_sized_by_the_profile_and_not_the_host,
    threads_start_in_a_storm_of_signals,
    forks_survive_their_childrens_signals,
    everyday_shell_tools,
    node_with_workers_and_children: "/usr/bin/node",
    c_with_threads_and_arguments: "/usr/bin/cc",
    java_with_threads_and_files: "/usr/bin/javac",
    a_venv_in_a_closed_home_runs_and_stays_read_only,
    an_interpreter_in_the_homes_bin_does_not_open_the_home,
];

#[track_caller]
fn is_clean(ran: &Ran, stdout: &str) {
    assert_eq!(ran.prints(stdout).report["denials"], serde_json::json!([]), "{ran:#?}");
}

fn python_concurrency_and_loopback(f: &Fixture) {
    let code = "
import asyncio, concurrent.futures, http.server, multiprocessing, threading, urllib.request
from multiprocessing import shared_memory
async def child():
    process = await asyncio.create_subprocess_exec('echo', 'hi', stdout=asyncio.subprocess.PIPE)
    return (await process.communicate())[0]
if __name__ == '__main__':
    for method in ('fork', 'spawn', 'forkserver'):
        with multiprocessing.get_context(method).Pool() as pool: assert pool.map(abs, [-1]) == [1]
    with multiprocessing.Manager() as manager: assert len(manager.list([1])) == 1
    with concurrent.futures.ProcessPoolExecutor() as pool: assert pool.submit(abs, -1).result() == 1
    block = shared_memory.SharedMemory(create=True, size=100); block.close(); block.unlink()
    assert asyncio.run(child()) == b'hi\\n'
    server = http.server.HTTPServer(('localhost', 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(urllib.request.urlopen(f'http://localhost:{server.server_port}/program.py').status)";
    is_clean(&f.python(&[], code), "200\n");
}

fn python_standard_library(f: &Fixture) {
    let code = "
import getpass, hashlib, locale, os, platform, shutil, socket, sqlite3, ssl, sys, tarfile, uuid
database = sqlite3.connect('a.db'); database.execute('pragma journal_mode=wal'); database.execute('create table t(x)')
os.makedirs('a/b'); shutil.copy2('a.db', 'a/b'); shutil.copytree('a', 'c'); shutil.move('c/b', 'd')
tarfile.open(shutil.make_archive('x', 'gztar', 'a')).extractall('e'); shutil.rmtree('e'); shutil.disk_usage('.')
os.mkfifo('fifo'); uuid.uuid4(); platform.platform(); ssl.create_default_context(); socket.getfqdn()
print(getpass.getuser(), socket.gethostbyname(socket.gethostname()), sys.flags.isolated, 'é')";
    is_clean(&f.python(&[], code), "sandbox 127.0.0.1 1 é\n");
}

fn pools_are_sized_by_the_profile_and_not_the_host(f: &Fixture) {
    let code = "import os; print(os.sysconf('SC_NPROCESSORS_ONLN'), os.environ['OPENBLAS_NUM_THREADS'])";
    is_clean(&f.python(&[], code), "2 1\n");
    is_clean(&f.python(&["-p", &f.profile("[run]\ncpu_count = 7")], code), "7 1\n");
}

/// Thread creation waits for the supervisor, and a signal must not turn that wait into an error.
fn threads_start_in_a_storm_of_signals(f: &Fixture) {
    let code = "
import signal, threading
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
for _ in range(2000): t = threading.Thread(); t.start(); t.join()
signal.setitimer(signal.ITIMER_REAL, 0)";
    is_clean(&f.python(&[], code), "");
}

fn forks_survive_their_childrens_signals(f: &Fixture) {
    let line =
        "for i in $(seq 100); do true & true & true & wait; (true & exit 3); [ $? = 3 ] || exit 1; done";
    is_clean(&f.run(&["--", "sh", "-c", line]), "");
}

fn everyday_shell_tools(f: &Fixture) {
    let code = "set -euo pipefail
mkdir -p d/e; seq 5 >d/a; cp -a d c; mv c b; ln -s a d/l; touch -d 2020-01-01 d/a; sed -i 1d d/a
tar czf t.tgz d; tar xzf t.tgz -C b; find . -name a | xargs cat | sort -u | grep -c . >/dev/null
ls -lR >/dev/null; du -s . >/dev/null; df . >/dev/null; stat d >/dev/null; id >/dev/null; nice true; timeout 5 true
printf '#!/bin/sh\\necho \"$1\"' >helper; chmod +x helper; ./helper \"$(awk 'END { print NR }' <(cat d/a))\"
cat <<<\"$(whoami) $(date -d @0 +%H)\"";
    is_clean(&f.script(&[], "tools.sh", code), "4\nsandbox 00\n");
}

fn node_with_workers_and_children(f: &Fixture) {
    let code = "
const fs = require('fs/promises'), http = require('http'), { Worker } = require('worker_threads');
const server = http.createServer((_, response) => response.end('served')).listen(0, '127.0.0.1', async () => {
  await fs.writeFile('a', require('child_process').execSync('echo child')); await fs.copyFile('a', 'b');
  await new Promise(done => new Worker('1', { eval: true }).on('exit', done));
  const reply = await fetch(`http://127.0.0.1:${server.address().port}`);
  console.log(await reply.text(), (await fs.readFile('b', 'utf8')).trim()); process.exit(0);
});";
    is_clean(&f.script(&[], "all.js", code), "served child\n");
}

fn c_with_threads_and_arguments(f: &Fixture) {
    let code = "#include <math.h>\n#include <pthread.h>\n#include <stdio.h>
void *show(void *word) { printf(\"%s %g\\n\", (char *)word, sqrt(*(char *)word + 4)); return 0; }
int main(int count, char **words) { pthread_t t; pthread_create(&t, 0, show, words[1]); pthread_join(t, 0); }";
    is_clean(&f.run(&[&f.file("-odd name.c", code), "--x"]), "--x 7\n");
}

fn java_with_threads_and_files(f: &Fixture) {
    let code = "import java.nio.file.*; import java.util.stream.*;
public class Sum { public static void main(String[] words) throws Exception {
    Files.writeString(Path.of(\"a\"), \"é\" + IntStream.range(0, 100).parallel().sum()); java.util.UUID.randomUUID();
    new ProcessBuilder(\"true\").start().waitFor(); new java.net.ServerSocket(0).close();
    System.out.println(Files.readString(Path.of(\"a\")) + \" \" + Runtime.getRuntime().availableProcessors());
} }";
    is_clean(&f.script(&[], "Sum.java", code), "é4950 2\n");
}

fn a_venv_in_a_closed_home_runs_and_stays_read_only(f: &Fixture) {
    let code = "
import mine, os, shutil, sys
print(mine.value, os.access(sys.prefix, os.W_OK), shutil.which('python3') == sys.prefix + '/bin/python3', os.listdir(sys.prefix + '/..'))";
    for kind in ["--symlinks", "--copies"] {
        let make = format!(
            "rm -rf env; umask 077; {PYTHON} -m venv {kind} --without-pip env; cd env/lib/*/site-packages; echo value=7 >mine.py"
        );
        f.shell(&make).prints("");
        for interpreter in ["env/bin/python", "env"] {
            is_clean(&f.python(&["--interpreter", interpreter], code), "7 False True ['env']\n");
        }
    }
}

fn an_interpreter_in_the_homes_bin_does_not_open_the_home(f: &Fixture) {
    f.file("lib/secret", "");
    f.folder("bin");
    let interpreter = f.install("/bin/bash".as_ref(), "bin/bash");
    let ran =
        f.script(&["--interpreter", interpreter.to_str().unwrap()], "list.sh", &format!("ls {}", f.path("")));
    is_clean(&ran, "bin\n");

    f.file("project/.env", "secret");
    f.shell("mkdir project/bin project/lib; cp bin/bash project/bin").prints("");
    let list = format!("ls -A {}", f.path("project"));
    is_clean(&f.script(&["--interpreter", "project/bin/bash"], "list.sh", &list), "bin\nlib\n");
}
