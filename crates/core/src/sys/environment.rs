//! The process's own variables, read where they lie, so that a secret among them leaves no copy.

use std::ffi::CStr;

pub fn with_value<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    // SAFETY: getenv returns null or a C string. Whoever changes the environment meanwhile has promised not to.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| read(CStr::from_ptr(value).to_bytes()))
    }
}

/// Overwrites every variable.
///
/// # Safety
/// Only in a fork, whose copy of the environment nobody else uses.
pub(crate) unsafe fn wipe() {
    unsafe extern "C" {
        static environ: *const *mut libc::c_char;
    }
    // SAFETY: the array ends in a null, and each entry is a C string in writable memory, as the kernel or setenv left it.
    unsafe {
        for entry in (0..).map(|position| *environ.add(position)).take_while(|entry| !entry.is_null()) {
            entry.write_bytes(0, libc::strlen(entry));
        }
    }
}
