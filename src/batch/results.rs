//! Where results go. Each is appended in one write, so a kill or a full disk can tear only the last.

use super::csv_rows;
use super::record::Record;
use nix::fcntl::{Flock, FlockArg};
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::text::{escape_json, quoted};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const IN_USE: &str = "another batch is writing it";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Jsonl,
    Csv,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum IfItExists {
    Refuse,
    Replace,
    Resume,
}

pub(crate) struct Results {
    file: File,
    name: PathBuf,
    format: Format,
    /// Two batches that resumed one file would each run the same tasks.
    _lock: Option<Flock<File>>,
    /// After a torn write, any other would be joined to it.
    failure: Option<Error>,
}

fn csv_line(cells: Vec<String>) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells).and_then(|()| Ok(writer.flush()?)).expect("memory can be written");
    writer.into_inner().expect("it was flushed")
}

fn lock(file: &File) -> io::Result<Flock<File>> {
    // A sandbox that a killed batch had just forked holds the lock for a moment longer.
    for _ in 0..100 {
        match Flock::lock(file.try_clone()?, FlockArg::LockExclusiveNonblock) {
            Ok(lock) => return Ok(lock),
            Err((_, nix::errno::Errno::EAGAIN)) => std::thread::sleep(std::time::Duration::from_millis(20)),
            Err((_, errno)) => return Err(errno.into()),
        }
    }
    Err(io::Error::other(IN_USE))
}

impl Results {
    /// `earlier` is given each result that the file has, and says whether it stays. Without `path` they go to stdout.
    pub(crate) fn open(
        path: Option<&Path>,
        format: Format,
        choice: IfItExists,
        mut earlier: impl FnMut(Record) -> Result<bool>,
    ) -> Result<Self> {
        let name = path.unwrap_or(Path::new("stdout")).to_owned();
        let failed = |cause| Error::input(format!("cannot write {}: {}", quoted(&name), describe(cause)));
        let file = match path {
            Some(path) => {
                File::options().read(choice == IfItExists::Resume).append(true).create(true).open(path)
            }
            None => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        };
        let file = file.map_err(failed)?;
        let is_kept = path.is_some() && file.metadata().map_err(failed)?.is_file();
        let lock = is_kept.then(|| lock(&file)).transpose().map_err(failed)?;
        // The batch that held the lock may have put another file in this one's place.
        if is_kept && file.metadata().map_err(failed)?.nlink() == 0 {
            return Err(failed(io::Error::other(IN_USE)));
        }
        let mut results = Self { file, name: name.clone(), format, _lock: lock, failure: None };
        let mut dropped = Vec::new();
        let whole = match choice {
            _ if !is_kept || results.file.metadata().map_err(failed)?.len() == 0 => 0,
            IfItExists::Refuse => {
                return Err(Error::input(format!(
                    "{} exists; finish it with --resume, or replace it with --force",
                    quoted(&name)
                )));
            }
            IfItExists::Replace => 0,
            IfItExists::Resume => results.read_back(|record, place| {
                earlier(record).map(|stays| dropped.extend((!stays).then_some(place)))
            })?,
        };
        is_kept.then(|| results.file.set_len(whole)).transpose().map_err(failed)?;
        (!dropped.is_empty()).then(|| results.cut_out(&dropped)).transpose().map_err(failed)?;
        if format == Format::Csv && whole == 0 {
            results.write(&csv_line(csv_rows::header()))?;
        }
        Ok(results)
    }

    pub(crate) fn append(&mut self, record: &Record) -> Result<()> {
        self.write(&match self.format {
            Format::Csv => csv_line(csv_rows::cells(record)),
            Format::Jsonl => (escape_json(&serde_json::to_string(record).expect("every key is a string"))
                + "\n")
                .into_bytes(),
        })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.failure.is_none()
            && let Err(cause) = self.file.write_all(bytes)
        {
            let advice = self
                ._lock
                .as_ref()
                .map_or("", |_| "; what is written is kept, and --resume goes on from there");
            self.failure = Some(Error::host(format!(
                "cannot write to {}: {}{advice}",
                quoted(&self.name),
                describe(cause)
            )));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Puts a copy without these parts in the file's place, so that a kill leaves the one or the other.
    fn cut_out(&mut self, parts: &[Range<u64>]) -> io::Result<()> {
        let real = self.name.canonicalize()?;
        let temporary = real.with_file_name(format!(".qharden-{:016x}", qharden_core::sys::random()?));
        let mut copy = File::options().append(true).create_new(true).mode(0o600).open(&temporary)?;
        let mut fill = || {
            let (lock, mut start) = (lock(&copy)?, 0);
            for part in parts.iter().cloned().chain(std::iter::once(u64::MAX..u64::MAX)) {
                self.file.seek(SeekFrom::Start(start))?;
                io::copy(&mut (&self.file).take(part.start - start), &mut copy)?;
                start = part.end;
            }
            copy.set_permissions(self.file.metadata()?.permissions())?;
            copy.sync_all()?;
            std::fs::rename(&temporary, &real).map(|()| lock)
        };
        self._lock = Some(fill().inspect_err(|_| _ = std::fs::remove_file(&temporary))?);
        self.file = copy;
        Ok(())
    }

    /// Returns how many bytes are whole results. `earlier` is given each with its place.
    fn read_back(&self, mut earlier: impl FnMut(Record, Range<u64>) -> Result<()>) -> Result<u64> {
        let failed = |cause| Error::input(format!("cannot read {}: {}", quoted(&self.name), describe(cause)));
        let foreign = |line: u64| {
            Error::input(format!(
                "{}:{line}: this is no result of `qharden batch`, so nothing was changed",
                self.name.display()
            ))
        };
        let length = self.file.metadata().map_err(failed)?.len();
        let start =
            if self.format == Format::Csv { csv_line(csv_rows::header()) } else { b"{\"id\":".to_vec() };
        let starts_well = |at: u64| {
            let mut found = vec![0; start.len().min((length - at) as usize)];
            self.file.read_exact_at(&mut found, at).is_ok() && start.starts_with(&found)
        };
        let mut whole = 0;
        if self.format == Format::Jsonl {
            for (number, line) in (1..).zip(BufReader::new(&self.file).split(b'\n')) {
                let line = line.map_err(failed)?;
                let end = whole + line.len() as u64 + 1;
                match serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line)) {
                    Err(_) if serde_json::from_slice::<serde::de::IgnoredAny>(&line).is_ok() => {
                        return Err(foreign(number));
                    }
                    // After a power cut, the end of a file can be zeroes.
                    _ if end > length && (starts_well(whole) || line.iter().all(|byte| *byte == 0)) => break,
                    Ok(record) if end <= length => earlier(record, whole..end)?,
                    _ if line.trim_ascii().is_empty() => {}
                    _ => return Err(foreign(number)),
                }
                whole = end.min(length);
            }
            return Ok(whole);
        }
        if !starts_well(0) {
            return Err(foreign(1));
        }
        let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(&self.file);
        let mut row = csv::ByteRecord::new();
        while reader.read_byte_record(&mut row).map_err(|cause| failed(cause.into()))? {
            let (end, mut last) = (reader.position().byte(), [0]);
            let is_ended = self.file.read_exact_at(&mut last, end - 1).is_ok() && last == *b"\n";
            match csv::StringRecord::from_byte_record(row.clone()).ok().as_ref().and_then(csv_rows::record) {
                Some(record) if is_ended => earlier(record, whole..end)?,
                _ if whole == 0 && is_ended => {}
                _ if end == length => break,
                _ => return Err(foreign(row.position().map_or(0, csv::Position::line))),
            }
            whole = end;
        }
        Ok(whole)
    }
}
