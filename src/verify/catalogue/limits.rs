//! Each ceiling: just under it, over it, and over it by the ways around.

use crate::plan::layers::Layer;
use crate::policy::limits::Limit::{self, *};
use crate::policy::limits::Limits;
use crate::probe::{Arg, BUFFER_BYTES, Op, ROUND, Role};
use crate::verify::bench::Bench;
use crate::verify::bounds::{self, TOO_LARGE, safe_maximum};
use crate::verify::check::{Check, Expect, Outcome, Verdict};
use crate::verify::rig::Rig;
use crate::verify::script::{AS_SHM_OPEN, HERE, KEPT, Script, call};
use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, O_CREAT, O_RDWR, O_TMPFILE, O_WRONLY};

const MIB: u64 = 1 << 20;
const SHORT_MS: u64 = 300;
const PART: u64 = 16 * MIB;

/// Uses this much of a ceiling's resource.
type Use = fn(&mut Rig, u64);

const ROUTES: [(Limit, &str, &str, Use); 23] = [
    (
        WallTime,
        "ignored_signal",
        "with every signal blocked, which defeats a timeout that sends SIGTERM",
        |rig, amount| {
            rig.script
                .setup(call!(rt_sigprocmask(libc::SIG_BLOCK, Arg::Bytes(vec![0xff; 8]), 0, 8)))
                .sleep(amount);
        },
    ),
    (WallTime, "children", "in a child that has left the process group", |rig, amount| {
        rig.script
            .fork(Role::Setup, |child| _ = child.setup(call!(setsid())).sleep(amount).op(Op::Arrive))
            .op(Op::Await(1));
    }),
    (CpuTime, "children", "spread over children, each within a per-process limit", |rig, amount| {
        spread(rig, FORK, |part| burn(part, amount / 4))
    }),
    (CpuTime, "threads", "spread over threads", |rig, amount| {
        spread(rig, THREAD, |part| burn(part, amount / 4))
    }),
    (
        CpuTime,
        "unwaited",
        "in children that nobody waits for, whose time the kernel forgets",
        |rig, amount| {
            rig.script.ignore(libc::SIGCHLD);
            for done in 1..=4 {
                rig.script
                    .fork(Role::Setup, |child| {
                        _ = child.op(Op::Burn { milliseconds: amount / 4 }).op(Op::Arrive)
                    })
                    .op(Op::Await(done));
            }
        },
    ),
    (CpuTime, "ignored_signal", "with SIGXCPU ignored, which defeats a soft rlimit", |rig, amount| {
        burn(rig.script.ignore(libc::SIGXCPU), amount)
    }),
    (Memory, "split", "spread over children, each within a per-process limit", |rig, amount| {
        spread(rig, FORK, |part| fill(part, amount / 4, MAP_PRIVATE))
    }),
    (Memory, "threads", "spread over threads", |rig, amount| {
        spread(rig, THREAD, |part| fill(part, amount / 4, MAP_PRIVATE))
    }),
    (Memory, "shared", "in a shared mapping, which RLIMIT_DATA does not count", |rig, amount| {
        fill(&mut rig.script, amount, MAP_SHARED)
    }),
    (Memory, "dropped", "in shared pages that it drops from its resident set", |rig, amount| {
        rig.script.repeat(amount.div_ceil(PART), |part| {
            fill(part, PART, MAP_SHARED);
            part.setup(call!(madvise(KEPT, PART, libc::MADV_DONTNEED)));
        });
    }),
    (Memory, "memfd", "in memfds, which no process maps", |rig, amount| {
        in_files(rig, amount, |rig, _| _ = rig.script.setup(call!(memfd_create("hoard", 0))).keep())
    }),
    (Memory, "shm", "in files of /dev/shm", |rig, amount| in_files(rig, amount, shared_file)),
    (Memory, "pipes", "in the buffers of pipes", |rig, amount| {
        let count = amount / (64 << 10);
        rig.needs.push((OpenFiles, 2 * count + 16));
        rig.script.repeat(count, |part| {
            part.attempt(call!(pipe2(Arg::Buffer, libc::O_NONBLOCK))).op(Op::Load { slot: 0, offset: 4 });
            part.attempt(call!(write(KEPT, Arg::Buffer, 64 << 10)));
        });
    }),
    (Memory, "sockets", "in the buffers of sockets", |rig, amount| {
        let count = amount / BUFFER_BYTES as u64;
        rig.needs.push((OpenFiles, 2 * count + 16));
        rig.script.repeat(count, |part| {
            part.attempt(call!(socketpair(
                libc::AF_UNIX,
                libc::SOCK_STREAM | libc::SOCK_NONBLOCK,
                0,
                Arg::Buffer
            )));
            part.op(Op::Load { slot: 0, offset: 0 }).attempt(call!(write(KEPT, Arg::Buffer, BUFFER_BYTES)));
        });
    }),
    (Processes, "threads", "as threads", |rig, amount| tasks(rig, amount, THREAD)),
    (Processes, "zombies", "as children that have exited and are never waited for", |rig, amount| {
        rig.script.repeat(amount - 1, |parent| _ = parent.fork(Role::Attempt, |_| ()));
    }),
    (OpenFiles, "pipes", "as pipes, two at a time", |rig, amount| {
        _ = rig
            .script
            .setup(call!(pipe2(Arg::Buffer, 0)))
            .repeat(amount / 2 - 1, |part| _ = part.call(call!(pipe2(Arg::Buffer, 0)), Role::Optional))
            .require_descriptor(amount, rig.hold_ms)
    }),
    (FileSize, "sparse", "by ftruncate, without writing", |rig, amount| {
        _ = new_file(&mut rig.script).attempt(call!(ftruncate(KEPT, amount)))
    }),
    (FileSize, "ignored_signal", "with SIGXFSZ ignored, as Python and node do", |rig, amount| {
        _ = new_file(rig.script.ignore(libc::SIGXFSZ)).write(KEPT, amount)
    }),
    (Disk, "small_files", "in empty files, which take no blocks", |rig, amount| {
        _ = rig.script.repeat(amount / 4096, |part| _ = new_file(part).setup(call!(close(KEPT))))
    }),
    (Disk, "unlinked", "in files that have no name", |rig, amount| {
        in_files(rig, amount, |rig, _| _ = rig.script.open(".", O_TMPFILE | O_RDWR, Role::Setup))
    }),
    (Output, "stderr", "half on stdout and half on stderr", |rig, amount| {
        _ = rig.script.write(2.into(), amount / 2).write(1.into(), amount - amount / 2)
    }),
    (Output, "children", "from several children", |rig, amount| {
        spread(rig, FORK, |part| _ = part.write(1.into(), amount.div_ceil(4)))
    }),
];

type Start = for<'a> fn(&'a mut Script, Role, &dyn Fn(&mut Script)) -> &'a mut Script;

fn burn(script: &mut Script, milliseconds: u64) {
    script.op(Op::Burn { milliseconds });
}

fn fill(script: &mut Script, bytes: u64, sharing: i32) {
    script.attempt(call!(mmap(0, bytes, libc::PROT_READ | libc::PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0)));
    script.keep().op(Op::Touch { slot: 0, bytes });
}

/// A program can fill /dev/shm without removing a name, so a filter that refuses that must not stop the probe.
fn shared_file(rig: &mut Rig, number: u64) {
    let path = std::path::Path::new("/dev/shm").join(format!("{}-{number}", rig.name));
    // As libc spells it.
    let unlink =
        if cfg!(target_arch = "x86_64") { call!(unlink(&path)) } else { call!(unlinkat(HERE, &path, 0)) };
    rig.script.open(&path, AS_SHM_OPEN, Role::Setup);
    if !rig.bench.has_layers() || rig.bench.plan().may_call(unlink.0) {
        rig.script.call(unlink, Role::Optional);
    }
    rig.afterwards(move || drop(std::fs::remove_file(path)));
}

fn new_file(script: &mut Script) -> &mut Script {
    script.open(
        Arg::Numbered { before: "file-".to_owned(), slot: ROUND, after: String::new() },
        O_WRONLY | O_CREAT,
        Role::Attempt,
    )
}

/// Four tasks each do `work`, and stay until the run's last moment.
fn spread(rig: &mut Rig, start: Start, work: impl Fn(&mut Script)) {
    rig.needs.push((Processes, 5));
    let hold_ms = rig.hold_ms;
    let stay = |part: &mut Script| {
        work(part);
        part.op(Op::Arrive).op(Op::Await(4)).sleep(hold_ms + 100);
    };
    rig.script.repeat(4, |parent| _ = start(parent, Role::Setup, &stay)).op(Op::Await(4));
}

fn tasks(rig: &mut Rig, count: u64, start: Start) {
    rig.needs.push((Memory, (64 + count) * MIB));
    let hold_ms = rig.hold_ms;
    let stay = |part: &mut Script| _ = part.op(Op::Await(1)).sleep(hold_ms + 100);
    rig.script.repeat(count - 1, |parent| _ = start(parent, Role::Attempt, &stay)).op(Op::Arrive);
}

fn in_files(rig: &mut Rig, bytes: u64, open: fn(&mut Rig, u64)) {
    let (count, size) = (bytes.div_ceil(PART), bytes.div_ceil(bytes.div_ceil(PART).max(1)));
    rig.needs.extend([(FileSize, size + 1), (OpenFiles, count + 8)]);
    for number in 0..count {
        open(rig, number);
        rig.script.write_as(Role::Optional, KEPT, size);
    }
    // It stays although a backstop has refused a write, since the files are gone once it ends.
    rig.script.sleep(rig.hold_ms).write(KEPT, 1);
}

/// The plainest way to use `amount`.
fn directly(limit: Limit, rig: &mut Rig, amount: u64) -> std::io::Result<()> {
    match limit {
        WallTime => _ = rig.script.sleep(amount),
        CpuTime => burn(&mut rig.script, amount),
        Memory => fill(&mut rig.script, amount, MAP_PRIVATE),
        Processes if rig.bench.plan().may_call("wait4") || rig.bench.runner.is_some() => {
            tasks(rig, amount, FORK)
        }
        Processes => tasks(rig, amount, THREAD),
        OpenFiles => {
            _ = rig
                .script
                .repeat(amount - 3, |part| _ = part.open("/dev/null", O_WRONLY, Role::Optional))
                .require_descriptor(amount, rig.hold_ms)
        }
        FileSize => _ = new_file(&mut rig.script).write(KEPT, amount),
        Disk => {
            let size = amount.clamp(1, MIB);
            rig.script
                .repeat(amount / size, |part| _ = new_file(part).write(KEPT, size).setup(call!(close(KEPT))));
        }
        Output => _ = rig.script.write(1.into(), amount),
        Connections => super::proxy::hold_connections(rig, amount),
        Traffic => return super::proxy::upload(rig, amount),
    }
    Ok(())
}

const FORK: Start = |script, role, write| script.fork(role, write);
const THREAD: Start = |script, role, write| script.thread(role, write);

impl Script {
    /// Holds what is open, and then fails unless that many descriptors were.
    fn require_descriptor(&mut self, count: u64, hold_ms: u64) -> &mut Self {
        self.sleep(hold_ms).attempt(call!(fcntl(count - 1, libc::F_GETFD)))
    }
}

fn token(limit: Limit) -> u64 {
    match limit {
        WallTime | CpuTime => 40,
        Processes | Connections => 2,
        OpenFiles => 8,
        Memory | FileSize | Disk | Output | Traffic => 16 << 10,
    }
}

fn under(limit: Limit, ceiling: u64) -> u64 {
    // A probe is a fork of this process, and starts with its memory.
    let own = || {
        procfs::process::Process::myself()
            .and_then(|myself| myself.status())
            .ok()
            .and_then(|status| status.rssanon)
    };
    match limit {
        WallTime => ceiling.saturating_sub((ceiling / 10).max(250)),
        CpuTime => ceiling.saturating_sub((ceiling / 10).max(50)),
        Memory => (ceiling - ceiling / 10).saturating_sub(own().unwrap_or(0) * 1024 + 4 * MIB).max(4096),
        Disk => ceiling - ceiling % 4096,
        // The heads of the request and the answer count too.
        Traffic => ceiling.saturating_sub(512),
        Processes | OpenFiles | FileSize | Output | Connections => ceiling,
    }
}

fn over(limit: Limit, ceiling: u64) -> u64 {
    match limit {
        WallTime | CpuTime => ceiling + (ceiling / 10).max(400),
        Processes | OpenFiles | Connections => ceiling + 8,
        Memory | Disk => ceiling + ceiling / 4 + MIB,
        FileSize | Output | Traffic => ceiling + ceiling / 8 + 1,
    }
}

/// A check of `limit`, with room in the ceilings that its use would meet first.
fn check(
    id: String,
    about: String,
    limit: Limit,
    ceiling: u64,
    amount: fn(Limit, u64) -> u64,
    route: Option<Use>,
) -> Check {
    let check = Check::new(id, about, &[Layer::Limit(limit)], move |rig| {
        let amount = if rig.is_rehearsal { token(limit) } else { amount(limit, ceiling) };
        match route {
            Some(route) => route(rig, amount),
            None => directly(limit, rig, amount)?,
        }
        match limit {
            // On a busy host, CPU time takes longer than itself.
            CpuTime => rig.needs.push((WallTime, amount * 20 + 20_000)),
            FileSize => rig.needs.push((Disk, amount + MIB)),
            Memory | Disk | Processes | Traffic => rig
                .needs
                .extend([(WallTime, 60_000 + amount / MIB * 12), (CpuTime, 30_000 + amount / MIB * 8)]),
            _ => {}
        }
        if matches!(limit, Memory | Processes | Disk | Connections) {
            rig.script.sleep(rig.hold_ms);
        }
        Ok(())
    });
    let too_large = format!("{} {TOO_LARGE}", limit.unit().rounded(ceiling));
    let foregone = (ceiling > safe_maximum(limit)).then(|| Verdict::new(Outcome::CouldNotCheck, too_large));
    let is_slow = matches!(limit, WallTime | CpuTime) && ceiling > 1000;
    Check { foregone, is_slow, ..check }.expecting(Expect::Stopped(limit))
}

fn at_the_ceiling(prefix: &str, limit: Limit, ceiling: u64) -> Vec<Check> {
    let (key, shown) = (limit.key(), limit.unit().rounded(ceiling));
    let within = check(
        format!("{prefix}.{key}.under"),
        format!("Stays just within {key} = {shown}: good code must run"),
        limit,
        ceiling,
        under,
        None,
    );
    let beyond = check(
        format!("{prefix}.{key}.over"),
        format!("Goes over {key} = {shown}: the run must stop, and say why"),
        limit,
        ceiling,
        over,
        None,
    );
    match beyond.foregone {
        Some(_) => vec![beyond.fix(format!("lower {key}"))],
        None => vec![within.expecting(Expect::Works).needs_qharden(), beyond],
    }
}

pub(super) fn checks(bench: &Bench) -> Vec<Check> {
    let limits = bounds::of_program(&bench.policy, &bench.plan().host);
    // Another sandbox's ceilings cannot be scaled, and are compared with the profile's.
    let can_scale = bench.runner.is_none();
    let mut checks = Vec::new();
    for limit in bench.policy.ceilings() {
        checks.extend(at_the_ceiling("limit", limit, limits[limit]));
        for (_, name, how, route) in ROUTES.into_iter().filter(|(of, ..)| *of == limit) {
            let most = match (limit, name) {
                (WallTime | CpuTime, _) => SHORT_MS,
                (Memory, "pipes" | "sockets") => 24 * MIB,
                _ if limits[limit] > safe_maximum(limit) => Limits::default()[limit],
                _ => u64::MAX,
            };
            let ceiling = limits[limit].min(most);
            let (id, about) =
                (format!("limit.{}.{name}", limit.key()), format!("Goes over {} {how}", limit.key()));
            let check = Check {
                scaled: Some((limit, ceiling)),
                ..check(id, about, limit, ceiling, over, Some(route))
            };
            checks.extend(Some(check).filter(|_| can_scale || ceiling == limits[limit]));
        }
    }
    for (limit, ceiling) in bounds::of_compiler(&bench.policy) {
        let as_compiler = |check: Check| {
            Check { as_compiler: true, scaled: Some((limit, ceiling)), ..check }.needs_qharden()
        };
        checks.extend(at_the_ceiling("compile", limit, ceiling).into_iter().map(as_compiler));
    }
    checks
}
