//! The programs that the kernel starts on a file's behalf, which no syscall names.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// The interpreter of a `#!` script, or the loader of a 64-bit ELF program.
pub(super) fn of(file: &File) -> Option<PathBuf> {
    let mut start = [0; 256];
    file.metadata().ok().filter(|found| found.is_file()).and_then(|_| file.read_at(&mut start, 0).ok())?;
    let path = match start {
        [b'#', b'!', ref line @ ..] => line
            .split(|byte| b"\n\0".contains(byte))
            .next()?
            .split(|byte| b" \t".contains(byte))
            .find(|word| !word.is_empty())?
            .to_vec(),
        [0x7f, b'E', b'L', b'F', 2, ..] => elf_loader(file, &start)?,
        _ => return None,
    };
    Some(OsStr::from_bytes(&path).into())
}

fn elf_loader(file: &File, header: &[u8]) -> Option<Vec<u8>> {
    const PT_INTERP: u32 = 3;
    const ENTRY_BYTES: usize = 56;
    let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().map(|word| u64::from_le_bytes(*word));
    let mut table = vec![0; usize::from(u16::from_le_bytes([header[56], header[57]])).min(256) * ENTRY_BYTES];
    file.read_exact_at(&mut table, word(header, 32)?).ok()?;
    let entry = table.chunks(ENTRY_BYTES).find(|entry| entry.starts_with(&PT_INTERP.to_le_bytes()))?;
    let mut path = vec![0; word(entry, 32)?.min(4096) as usize];
    file.read_exact_at(&mut path, word(entry, 8)?).ok()?;
    path.pop().map(|_| path)
}
