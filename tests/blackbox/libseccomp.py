"""Compares compiled BPF with what libseccomp builds from an OCI file, read as a runtime with no capability does.

Usage: libseccomp.py FILE.json FILTER.bpf. Prints each difference once, and then how many calls were compared.
"""

import ctypes
import errno
import itertools
import json
import os
import platform
import struct
import sys
import tempfile

ARCH, AUDIT = {"x86_64": ("amd64", 0xC000003E), "aarch64": ("arm64", 0xC00000B7)}[platform.machine()]
OPERATORS = ["NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ"]
ALLOW, ERRNO, KILL = 0x7FFF0000, 0x50000, 0x80000000
WORD = 0xFFFFFFFF


class Comparison(ctypes.Structure):
    _fields_ = [("arg", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64)]


def action(name, number, spelled):
    if name == "SCMP_ACT_ERRNO":
        return ERRNO | (getattr(errno, spelled) if spelled else errno.EPERM if number is None else number)
    return {"SCMP_ACT_ALLOW": ALLOW, "SCMP_ACT_KILL_PROCESS": KILL}[name]


def applies(rule):
    includes, excludes = rule.get("includes") or {}, rule.get("excludes") or {}
    is_for_here = ARCH in (includes.get("arches") or [ARCH]) and ARCH not in (excludes.get("arches") or [])
    return is_for_here and not includes.get("caps")


def build(library, profile):
    """The filter, and for each syscall and argument the values that its rules name."""
    default = action(profile["defaultAction"], profile.get("defaultErrnoRet"), profile.get("defaultErrno"))
    context, named = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(default))), {}
    for rule in filter(applies, profile["syscalls"]):
        answer, args = action(rule["action"], rule.get("errnoRet"), rule.get("errno")), rule.get("args") or []
        tests = [
            Comparison(arg["index"], OPERATORS.index(arg["op"][9:]) + 1, arg["value"], arg.get("valueTwo", 0))
            for arg in args
        ]
        for name in rule.get("names") or [rule["name"]]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number >= 0 and answer != default:
                array = (Comparison * len(tests))(*tests)
                result = library.seccomp_rule_add_array(
                    context, ctypes.c_uint32(answer), number, len(tests), array
                )
                assert result == 0, (name, result)
                for test in tests:
                    named.setdefault(number, {}).setdefault(test.arg, set()).update([test.a, test.b])
    with tempfile.TemporaryFile() as file:
        assert library.seccomp_export_bpf(context, file.fileno()) == 0
        return os.pread(file.fileno(), 1 << 20, 0), named


def run(program, number, args):
    data, at, value = struct.pack("IIQ6Q", number, AUDIT, 0, *args), 0, 0
    while True:
        code, yes, no, k = program[at]
        at += 1
        if code == 0x06:
            return k
        elif code == 0x20:
            (value,) = struct.unpack_from("I", data, k)
        elif code == 0x54:
            value &= k
        elif code == 0x05:
            at += k
        else:
            at += yes if {0x15: value == k, 0x25: value > k, 0x35: value >= k}[code] else no


def boundaries(values):
    near = {(value + step) & WORD for value in values for step in (-1, 0, 1)} | {0, WORD}
    near |= {1 << bit for bit in range(32)}
    return sorted(near | {value | 1 << 32 for value in values})


def spell(answer):
    return {ALLOW: "allow", KILL: "kill"}.get(answer) or errno.errorcode[answer - ERRNO]


def main(json_path, bpf_path):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    library.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p
    with open(json_path) as file, open(bpf_path, "rb") as compiled:
        reference, named = build(library, json.load(file))
        programs = [list(struct.iter_unpack("HBBI", code)) for code in (reference, compiled.read())]
    differences, count = set(), 0
    for number in range(1024):
        name = library.seccomp_syscall_resolve_num_arch(ctypes.c_uint32(AUDIT), number)
        if name is None:
            continue
        tested = named.get(number, {})
        choices = [boundaries(tested[index]) if index in tested else [0] for index in range(6)]
        for args in itertools.chain(itertools.product(*choices), [[WORD] * 6]):
            theirs, ours = (run(program, number, args) for program in programs)
            count += 1
            # Every argument that these files test is an int, whose upper half the kernel drops.
            if theirs != ours and run(programs[0], number, [arg & WORD for arg in args]) == ours:
                differences.add(f"{name.decode()}: upper half ignored")
            elif theirs != ours:
                first = f"({args[0] & WORD})" if tested else ""
                differences.add(f"{name.decode()}{first}: {spell(ours)} for {spell(theirs)}")
    print(*sorted(differences), f"{count} calls", sep="\n")


main(*sys.argv[1:])
