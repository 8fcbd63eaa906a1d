//! A private folder, a user, and ways to run things as that user with and without qharden.

use serde_json::Value;
use std::cell::Cell;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::RwLock;
use std::time::{Duration, Instant};

pub const PYTHON: &str = "/usr/bin/python3";
/// Who the ordinary user is when root runs the tests.
pub const ORDINARY_ID: u32 = 54321;
/// A fork while a program is being copied would make its exec fail with ETXTBSY.
static COPYING: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum User {
    Root,
    Ordinary,
}

fn started_as_root() -> bool {
    nix::unistd::geteuid().is_root()
}

impl User {
    pub fn is_available(self) -> bool {
        self == User::Ordinary || started_as_root()
    }
}

pub struct Fixture {
    pub user: User,
    /// Mode 0700 and owned by the user, like a home.
    folder: tempfile::TempDir,
    pub binary: PathBuf,
    /// What `pretend.py` makes this host look like to qharden.
    host: Cell<Option<&'static str>>,
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub report: Value,
}

impl Fixture {
    /// QHARDEN_TEST_BINARY names another build to test, unless the case needs the debug one.
    pub fn new(user: User, needs_debug_build: bool) -> Self {
        let folder = tempfile::Builder::new().prefix("qharden-test-").tempdir_in("/var/tmp").unwrap();
        let mut fixture = Self { user, folder, binary: PathBuf::new(), host: Cell::new(None) };
        fs::set_permissions(fixture.home(), fs::Permissions::from_mode(0o700)).unwrap();
        fixture.own(fixture.home());
        let program = std::env::var("QHARDEN_TEST_BINARY")
            .ok()
            .filter(|_| !needs_debug_build)
            .unwrap_or(env!("CARGO_BIN_EXE_qharden").to_owned());
        fixture.binary = fixture.install(Path::new(&program), "qharden");
        fixture
    }

    /// The build folder may be closed to the ordinary user.
    pub fn install(&self, program: &Path, name: &str) -> PathBuf {
        let path = self.home().join(name);
        if fs::hard_link(program, &path).is_err() {
            let _copying = COPYING.write();
            fs::copy(program, &path).unwrap();
        }
        path
    }

    fn changes_user(&self) -> bool {
        self.user == User::Ordinary && started_as_root()
    }

    pub fn own(&self, path: &Path) {
        if self.changes_user() {
            chown(path, Some(ORDINARY_ID), Some(ORDINARY_ID)).unwrap();
        }
    }

    pub fn home(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> String {
        self.home().join(name).to_str().unwrap().to_owned()
    }

    pub fn folder(&self, name: &str) -> String {
        let path = self.home().join(name);
        if !path.exists() {
            self.folder(Path::new(name).parent().unwrap().to_str().unwrap());
            fs::create_dir(&path).unwrap();
            self.own(&path);
        }
        self.path(name)
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        self.folder(Path::new(name).parent().unwrap().to_str().unwrap());
        fs::write(self.path(name), content).unwrap();
        self.own(Path::new(&self.path(name)));
        self.path(name)
    }

    /// A profile that extends `python`.
    pub fn profile(&self, body: &str) -> String {
        self.file("profile.toml", format!("version = 1\nextends = \"python\"\n{body}"))
    }

    /// The same, of version 2.
    pub fn strict_profile(&self, body: &str) -> String {
        self.file("profile.toml", format!("version = 2\nextends = \"python\"\n{body}"))
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.home());
        command.current_dir(self.home()).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if self.changes_user() {
            command.uid(ORDINARY_ID).gid(ORDINARY_ID);
        }
        command
    }

    pub fn pretending(&self, host: &'static str) -> &Self {
        self.file("pretend.py", include_str!("pretend.py"));
        self.host.set(Some(host));
        self
    }

    pub fn qharden(&self, args: &[&str]) -> Command {
        let mut command = self.command(self.host.get().map_or(self.binary.as_path(), |_| Path::new(PYTHON)));
        self.host
            .get()
            .inspect(|host| _ = command.args(["-IS", &self.path("pretend.py"), host]).arg(&self.binary));
        command.args(args);
        command
    }

    pub fn start(&self, command: &mut Command) -> std::process::Child {
        let _not_copying = COPYING.read();
        command.spawn().unwrap()
    }

    /// Runs to the end, and picks up `report.json` if the command left one.
    pub fn finish(&self, command: &mut Command) -> Ran {
        let _ = fs::remove_file(self.path("report.json"));
        self.collect(self.start(command))
    }

    pub fn collect(&self, child: std::process::Child) -> Ran {
        let output = child.wait_with_output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ran {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            report: self.report(),
        }
    }

    pub fn report(&self) -> Value {
        fs::read(self.path("report.json")).map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap())
    }

    /// `qharden run ARGS`, with a report.
    pub fn run(&self, args: &[&str]) -> Ran {
        self.finish(self.qharden(&["run", "--report", "report.json"]).args(args))
    }

    pub fn script(&self, options: &[&str], name: &str, code: &str) -> Ran {
        self.run(&[options, &[&self.file(name, code)]].concat())
    }

    pub fn python(&self, options: &[&str], code: &str) -> Ran {
        self.script(options, "program.py", code)
    }

    pub fn unconfined(&self, code: &str) -> Ran {
        self.finish(self.command(PYTHON).args(["-I", "-c", code]))
    }

    /// A line of bash in which `qharden` is on the PATH.
    pub fn shell(&self, line: &str) -> Ran {
        self.finish(
            self.command("bash").args(["-c", line]).env("PATH", format!("{}:/usr/bin:/bin", self.path(""))),
        )
    }

    /// Shows that `attempt` works unconfined, and that in the sandbox it is reached and fails with this errno.
    #[track_caller]
    pub fn contains(&self, options: &[&str], attempt: &str, errno: &str) -> Ran {
        let code = attempting(attempt);
        let outside = self.unconfined(&code);
        assert_eq!(outside.stdout, "done\n", "the control must succeed: {attempt}\n{outside:#?}");
        let inside = self.python(options, &code);
        assert_eq!(inside.stdout, format!("refused {errno}\n"), "{attempt}\n{inside:#?}");
        inside
    }

    /// The second half of [`Fixture::contains`], for what must not be done unconfined.
    #[track_caller]
    pub fn refuses(&self, options: &[&str], attempt: &str, errno: &str) {
        let ran = self.python(options, &attempting(attempt));
        assert_eq!((ran.code, &ran.stdout), (Some(0), &format!("refused {errno}\n")), "{attempt}\n{ran:#?}");
    }
}

/// Python with the usual imports, and `call(number, ...)` for a raw syscall that raises on failure.
pub const PRELUDE: &str = "
import ctypes, errno, fcntl, mmap, os, resource, signal, socket, subprocess, sys, tempfile, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def call(number, *args):
    result = libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result == -1:
        raise OSError(ctypes.get_errno(), 'syscall')
    return result
MiB = 1 << 20
";

/// A program that prints "done", or "refused" and the errno's name.
pub fn attempting(attempt: &str) -> String {
    let body = attempt.replace('\n', "\n    ");
    format!(
        "{PRELUDE}\ntry:\n    {body}\n    print('done')\n\
         except OSError as e:\n    print('refused', errno.errorcode.get(e.errno, e.errno))\n"
    )
}

impl Ran {
    #[track_caller]
    pub fn is(&self, code: i32, status: &str) -> &Self {
        assert_eq!((self.code, self.report["status"].as_str()), (Some(code), Some(status)), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn prints(&self, stdout: &str) -> &Self {
        assert_eq!((self.code, self.stdout.as_str()), (Some(0), stdout), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn says(&self, fragments: &[&str]) -> &Self {
        for fragment in fragments {
            assert!(self.stderr.contains(fragment), "stderr lacks {fragment:?}: {self:#?}");
        }
        self
    }

    /// Checks the exit code, the report and the line on stderr, and returns the value observed.
    #[track_caller]
    pub fn stopped_by(&self, key: &str) -> u64 {
        self.is(124, "limit");
        let limit = &self.report["limit"];
        assert_eq!(limit["name"], key, "{self:#?}");
        let line = self.stderr.lines().last().unwrap_or("");
        assert!(line.starts_with("qharden: ") && line.contains(&format!("limits.{key}")), "{self:#?}");
        let observed = limit["observed"].as_u64().unwrap();
        assert!(observed > limit["ceiling"].as_u64().unwrap(), "{self:#?}");
        observed
    }

    /// How often the report says that this call was refused.
    pub fn denied(&self, name: &str) -> u64 {
        let denials = self.report["denials"].as_array().unwrap().iter();
        denials.filter(|denial| denial["name"] == name).map(|denial| denial["count"].as_u64().unwrap()).sum()
    }
}

/// The patience is far above what is needed; it only keeps a failure from being a hang.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The live processes whose command line holds `marker`.
pub fn processes_marked(marker: &str) -> Vec<i32> {
    let is_marked = |process: &procfs::process::Process| {
        process.cmdline().is_ok_and(|line| line.join(" ").contains(marker))
    };
    procfs::process::all_processes().unwrap().flatten().filter(is_marked).map(|process| process.pid).collect()
}

pub fn descendants(pid: i32) -> Vec<procfs::process::Process> {
    let tasks = procfs::process::Process::new(pid).and_then(|process| process.tasks()).into_iter().flatten();
    let children = tasks.flatten().flat_map(|task| task.children().unwrap_or_default());
    let with_its_own =
        |child: u32| procfs::process::Process::new(child as i32).into_iter().chain(descendants(child as i32));
    children.flat_map(with_its_own).collect()
}
