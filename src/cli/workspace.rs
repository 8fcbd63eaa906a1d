//! `qharden workspace`: one workspace, served to the Python package. It is no part of the command line's interface.
//!
//! Descriptors 0 and 1 are sockets, each with a thread, so that one can be used while the other waits for a command.
//! A request is a line of JSON, and so is its answer. Either is followed by as many bytes as its `bytes` says.

use super::interrupt::Interrupt;
use super::options::Overrides;
use crate::batch::record::Record;
use crate::error::{Context, Error, Result};
use crate::job::Job;
use crate::launch::{Sandbox, Workspace};
use crate::policy::Policy;
use crate::sys::process::pidfd_open;
use crate::task::{self, Language, Task, Whitespace};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The process that it dies with
    #[arg(long)]
    owner: i32,
    #[arg(long, default_value = "python")]
    profile: PathBuf,
    #[arg(long, value_enum, default_value = "trim")]
    whitespace: Whitespace,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "lowercase")]
enum Request {
    Open,
    /// With `words`, the task gives only the command's stdin.
    Run {
        task: Map<String, Value>,
        words: Option<Vec<String>>,
    },
    Put {
        name: PathBuf,
        bytes: u64,
    },
    Get {
        name: PathBuf,
    },
    Remove {
        name: PathBuf,
    },
    Pause,
    Resume,
}

struct Server {
    workspace: Workspace,
    language: Language,
    whitespace: Whitespace,
}

pub(super) fn main(args: &Args) -> Result<u8> {
    let owner = pidfd_open(args.owner).cannot("watch the workspace's owner")?;
    let mut policy = Policy::load(&args.profile)?;
    args.overrides.apply(&mut policy)?;
    let language = policy.interpreter.as_deref().and_then(Language::run_by).unwrap_or(Language::Python);
    language.make_reproducible(&mut policy);
    let interrupt = Interrupt::catch()?;
    let server = Arc::new(Server {
        workspace: Sandbox::new(&policy)?.workspace()?,
        language,
        whitespace: args.whitespace,
    });
    let (stdin, stdout) = (io::stdin(), io::stdout());
    for socket in [stdin.as_fd(), stdout.as_fd()] {
        let (server, socket) =
            (Arc::clone(&server), File::from(socket.try_clone_to_owned().cannot("use a socket")?));
        std::thread::Builder::new().spawn(move || server.serve(&socket)).cannot("start a thread")?;
    }
    let readable = |descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
    let mut endings = [
        readable(owner.as_fd()),
        readable(interrupt.descriptor()),
        PollFd::new(stdin.as_fd(), PollFlags::empty()),
    ];
    while poll(&mut endings, PollTimeout::NONE).is_err() {}
    server.workspace.close();
    Ok(0)
}

impl Server {
    fn serve(&self, mut socket: &File) -> io::Result<()> {
        let (mut requests, mut line) = (BufReader::new(socket), Vec::new());
        while requests.read_until(b'\n', &mut line)? > 0 {
            let (request, mut content) = (serde_json::from_slice(&std::mem::take(&mut line)), Vec::new());
            if let Ok(Request::Put { bytes, .. }) = request {
                content.resize(bytes as usize, 0);
                requests.read_exact(&mut content)?;
            }
            let request = request.map_err(|cause| Error::input(format!("a request is wrong: {cause}")));
            let (answer, content) = request
                .and_then(|request| self.answer(request, &content))
                .unwrap_or_else(|error| (json!({ "error": error.to_string() }), Vec::new()));
            socket.write_all(format!("{answer}\n").as_bytes()).and_then(|()| socket.write_all(&content))?;
        }
        Ok(())
    }

    fn answer(&self, request: Request, content: &[u8]) -> Result<(Value, Vec<u8>)> {
        match request {
            Request::Run { task, words } => {
                return Ok((json!({ "result": self.run(task, words)? }), Vec::new()));
            }
            Request::Get { name } => {
                return self.workspace.get(name).map(|content| (json!({ "bytes": content.len() }), content));
            }
            Request::Open => {}
            Request::Put { name, .. } => self.workspace.put(name, content)?,
            Request::Remove { name } => self.workspace.remove(name)?,
            Request::Pause => self.workspace.pause()?,
            Request::Resume => self.workspace.resume()?,
        }
        Ok((json!({}), Vec::new()))
    }

    fn run(&self, task: Map<String, Value>, words: Option<Vec<String>>) -> Result<Record> {
        let (task, token) =
            (Task::from_object(task, self.language).map_err(Error::input)?, task::new_token()?);
        let job = match words.as_deref() {
            None => task.job(&token),
            Some([]) => return Err(Error::input("the command is empty")),
            Some([program, args @ ..]) => {
                Job::command(program).args(args).stdin(task.stdin.as_deref().unwrap_or_default())
            }
        };
        let mut outcome = self.workspace.run(&job)?;
        task.oracle(&token).judge(&mut outcome, Some(self.whitespace));
        Ok(Record::of_task(&task, None).with(outcome))
    }
}
