//! The names and numbers of syscalls and errnos.

use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// No architecture that qharden supports numbers a syscall this high.
pub const NUMBER_LIMIT: u32 = 512;

static NATIVE_NUMBERS: LazyLock<FxHashMap<&str, u32>> = LazyLock::new(|| {
    let mut numbers = FxHashMap::with_capacity_and_hasher(NUMBER_LIMIT as usize * 3 / 4, Default::default());
    numbers.extend(Arch::NATIVE.syscalls().map(|(number, name)| (name, number)));
    numbers
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    #[cfg(target_arch = "x86_64")]
    pub const NATIVE: Arch = Arch::X86_64;
    #[cfg(target_arch = "aarch64")]
    pub const NATIVE: Arch = Arch::Aarch64;
    pub const ALL: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];

    /// The `AUDIT_ARCH_*` value that seccomp shows for this architecture's own calls.
    pub fn audit_id(self) -> u32 {
        match self {
            Arch::X86_64 => 0xc000_003e,
            Arch::Aarch64 => 0xc000_00b7,
        }
    }

    /// x32 calls carry x86-64's audit id and differ only by bit 30 of the number.
    pub(crate) fn is_x32(self, number: u32) -> bool {
        self == Arch::X86_64 && (0x4000_0000..0x8000_0000).contains(&number)
    }

    pub fn name(self, number: u32) -> Option<&'static str> {
        match self {
            Arch::X86_64 => syscall_numbers::x86_64::sys_call_name(number.into()),
            Arch::Aarch64 => syscall_numbers::aarch64::sys_call_name(number.into()),
        }
    }

    pub fn number(self, name: &str) -> Option<u32> {
        match self {
            Arch::NATIVE => NATIVE_NUMBERS.get(name).copied(),
            _ => self.syscalls().find(|(_, known)| *known == name).map(|(number, _)| number),
        }
    }

    pub fn syscalls(self) -> impl Iterator<Item = (u32, &'static str)> {
        (0..NUMBER_LIMIT).filter_map(move |number| Some((number, self.name(number)?)))
    }
}

/// Names of every supported architecture, so that one profile serves them all.
pub(crate) fn all_names() -> impl Iterator<Item = &'static str> {
    Arch::ALL.into_iter().flat_map(Arch::syscalls).map(|(_, name)| name)
}

/// The table's own spelling of `name`, if it is a syscall.
pub fn known_name(name: &str) -> Option<&'static str> {
    let native = NATIVE_NUMBERS.get_key_value(name).map(|(known, _)| *known);
    native.or_else(|| all_names().find(|known| known.eq_ignore_ascii_case(name.trim())))
}

pub fn errno_name(errno: i32) -> String {
    format!("{:?}", Errno::from_raw(errno))
}

pub fn known_errnos() -> impl Iterator<Item = i32> {
    (1..256).filter(|code| Errno::from_raw(*code) != Errno::UnknownErrno)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_known_syscall_lies_beyond_the_number_limit() {
        for arch in Arch::ALL {
            assert!((NUMBER_LIMIT..4096).all(|number| arch.name(number).is_none()));
        }
    }

    #[test]
    fn native_numbers_match_libc() {
        assert_eq!(Arch::NATIVE.name(libc::SYS_newfstatat as u32), Some("newfstatat"));
        assert_eq!(Arch::NATIVE.name(libc::SYS_clone3 as u32), Some("clone3"));
    }
}
