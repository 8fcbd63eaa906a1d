//! The process's own variables, read where they lie, so that a secret among them leaves no copy.

use std::ffi::CStr;

pub(crate) fn with_value<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    // SAFETY: getenv returns null or a C string. Whoever changes the environment meanwhile has promised not to.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| read(CStr::from_ptr(value).to_bytes()))
    }
}

/// Overwrites a variable's value.
///
/// # Safety
/// Only in a fork, whose copy of the environment nobody else uses.
pub(crate) unsafe fn wipe(name: &CStr) {
    // SAFETY: the value is a C string in writable memory, as the kernel or setenv left it.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        if !value.is_null() {
            value.write_bytes(0, libc::strlen(value));
        }
    }
}
