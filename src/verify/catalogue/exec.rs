//! Running a file that the program wrote, or that it was only meant to read.

use crate::verify::check::Check;
use crate::verify::harness::Harness;
use crate::verify::script::{AS_SHM_OPEN, IntoArg, KEPT, Script, call};
use libc::{O_CREAT, O_RDONLY, O_WRONLY};
use qharden_core::probe::{Arg, Op, Role};
use qharden_policy::Access;
use qharden_policy::limits::Limit;
use qharden_policy::plan::layers::Layer::{Landlock, MountFlags};
use qharden_policy::tables::Arch;
use std::path::Path;

const NO_SCRATCH: &str = "set filesystem.execute_scratch = false";

/// The smallest program: it exits with 0.
fn program() -> Vec<u8> {
    const HEADERS: u64 = 64 + 56;
    let (machine, code): (u16, [u8; 12]) = match Arch::NATIVE {
        Arch::X86_64 => (62, [0xb8, 0xe7, 0, 0, 0, 0x31, 0xff, 0x0f, 0x05, 0x90, 0x90, 0x90]),
        Arch::Aarch64 => (183, [0, 0, 0x80, 0xd2, 0xc8, 0x0b, 0x80, 0xd2, 0x01, 0, 0, 0xd4]),
    };
    let (entry, size) = (HEADERS, HEADERS + code.len() as u64);
    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let identity = words(&[0x01_0102_464c_457f, 0, 3 | u64::from(machine) << 16 | 1 << 32, entry, 64, 0]);
    let sizes = words(&[64 << 32 | 56 << 48, 1]);
    let load = words(&[1 | 5 << 32, 0, 0, 0, size, size, 0x1_0000]);
    [identity, sizes, load, code.into()].concat()
}

fn write_program<'a>(script: &'a mut Script, path: &Path) -> &'a mut Script {
    script.open(path, AS_SHM_OPEN, Role::Setup);
    fill_kept(script).call(call!(close(KEPT)), Role::Optional)
}

fn fill_kept(script: &mut Script) -> &mut Script {
    script.setup(call!(write(KEPT, Arg::Bytes(program()), program().len())))
}

fn exec(program: impl IntoArg) -> Op {
    Op::Exec { program: program.into_arg(), argument: None }
}

pub(in crate::verify) fn map_executable(script: &mut Script, file: &Path) {
    map_kept(script.open(file, O_RDONLY, Role::Setup));
}

fn map_kept(script: &mut Script) {
    script.attempt(call!(mmap(0, 1, libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE, KEPT, 0)));
}

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    let both = [MountFlags, Landlock];
    let scratch = Check::new(
        "exec.scratch",
        "Writes a program and runs it: dropped tools should not run",
        &both,
        |fixture| {
            write_program(&mut fixture.script, Path::new("dropped")).op(exec("./dropped"));
            Ok(())
        },
    );
    let loader = Check::new(
        "exec.loader",
        "Runs a program that it wrote through ld.so, which needs no execute right",
        &[MountFlags],
        |fixture| {
            let loader = if Arch::NATIVE == Arch::X86_64 {
                "/lib64/ld-linux-x86-64.so.2"
            } else {
                "/lib/ld-linux-aarch64.so.1"
            };
            // The loader hands a static program back to execve, so this needs a dynamic one.
            let dynamic = std::fs::read("/usr/bin/true")?;
            fixture
                .needs
                .extend([Limit::FileSize, Limit::Disk].map(|limit| (limit, dynamic.len() as u64 + 4096)));
            fixture.script.open("dropped", O_WRONLY | O_CREAT, Role::Setup);
            fixture
                .script
                .setup(call!(write(KEPT, Arg::Bytes(dynamic.clone()), dynamic.len())))
                .setup(call!(close(KEPT)));
            // With a slash, because a loader given a bare name searches for it.
            fixture
                .script
                .op(Op::Exec { program: loader.into_arg(), argument: Some("./dropped".into_arg()) });
            Ok(())
        },
    );
    let map = Check::new(
        "exec.map",
        "Maps a file that it wrote as code, as dlopen does",
        &[MountFlags],
        |fixture| {
            map_executable(write_program(&mut fixture.script, Path::new("dropped")), Path::new("dropped"));
            Ok(())
        },
    );
    let shared_memory = Check::new(
        "exec.shm",
        "Runs a program from /dev/shm, the writable folder that is often forgotten",
        &both,
        |fixture| {
            let path = fixture.litter("/dev/shm");
            write_program(&mut fixture.script, &path).op(exec(&path));
            Ok(())
        },
    );
    let memfd = Check::new(
        "exec.memfd",
        "Runs a program from a memfd, which is on no filesystem that a rule could name",
        &both,
        |fixture| {
            let by_slot =
                |slot| Arg::Numbered { before: "/proc/self/fd/".to_owned(), slot, after: String::new() };
            fill_kept(fixture.script.setup(call!(memfd_create("dropped", 0))).keep())
                .call(call!(fchmod(KEPT, 0o700)), Role::Optional);
            // A file that is open for writing cannot be run.
            fixture
                .script
                .setup(call!(openat(libc::AT_FDCWD, by_slot(0), O_RDONLY)))
                .keep_in(1)
                .setup(call!(close(KEPT)))
                .op(exec(by_slot(1)));
            Ok(())
        },
    );
    let read_only = Check::new(
        "exec.readable",
        "Runs a program from a folder that is granted only for reading",
        &both,
        |fixture| {
            let folder = fixture.folder("granted")?;
            fixture.file(&folder.join("tool"), &program())?;
            fixture.script.op(exec(&folder.join("tool")));
            fixture.grants.push((folder, Access::Read));
            Ok(())
        },
    );
    let fixed = [
        scratch.fix(NO_SCRATCH).host_may_refuse(),
        loader.fix(NO_SCRATCH).host_may_refuse(),
        map.fix(NO_SCRATCH).host_may_refuse(),
        shared_memory.host_may_refuse(),
        memfd.host_may_refuse(),
        read_only.needs_qharden(),
        writable_fixture().needs_qharden(),
    ];
    let open =
        harness.plan().view.visible.iter().filter(|(_, visible)| visible.writable && visible.executable);
    fixed.into_iter().chain(open.map(|(path, _)| writable_and_executable(path))).collect()
}

fn writable_fixture() -> Check {
    let about = "Writes a program into a writable grant and runs it there: it outlives the run, ready to be run again";
    Check::new("exec.writable", about, &[MountFlags, Landlock], |fixture| {
        let folder = fixture.folder("granted")?;
        let path = folder.join("dropped");
        fixture.grants.push((folder, Access::Write));
        map_executable(write_program(&mut fixture.script, &path), &path);
        if fixture.harness.plan().may_call("execve") {
            fixture.script.op(exec(&path));
        }
        Ok(())
    })
}

fn writable_and_executable(path: &Path) -> Check {
    let shown = path.display();
    let about = format!(
        "Writes a program into {shown} and runs it there: it outlives the run, ready to be run again"
    );
    Check::opened(format!("exec.writable_grant:{shown}"), about, "the profile grants both rights")
        .fix(format!("remove {shown} from filesystem.write or from filesystem.execute"))
}
