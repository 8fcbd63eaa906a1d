//! What libc, interpreters and common tools look for without being asked to. Each entry is the start of a path.

use std::path::Path;

/// Whatever reads these has a default for them.
const OPTIONAL: &str = "/etc/default/nss /etc/gai.conf /etc/host.conf /etc/ld.so.preload /etc/locale.alias \
    /etc/nsswitch.conf /etc/python /etc/selinux /etc/ssl/openssl.cnf /run/nscd /run/systemd /sys/fs/selinux \
    /sys/kernel/mm /usr/lib/locale /usr/share/locale /var/run/nscd /sys/fs/cgroup /sys/devices/system";

/// A program may also ask for these on purpose.
const USUAL: &str = "/dev/log /dev/tty /etc/bash /etc/gitattributes /etc/gitconfig /etc/inputrc /etc/ld.so.cache \
    /etc/localtime /etc/lsb-release /etc/os-release /etc/terminfo /etc/timezone /usr/share/zoneinfo";

fn is_in(list: &str, path: &Path) -> bool {
    list.split(' ').any(|start| path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()))
}

pub fn is_optional(path: &Path) -> bool {
    is_in(OPTIONAL, path) || path.iter().any(|part| part == "__pycache__")
}

pub fn is_usual(path: &Path) -> bool {
    is_in(USUAL, path)
}
