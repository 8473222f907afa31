//! A dead-letter file: an append-only log of letters and acknowledgements. All of this blocks.
//!
//! A crash can only tear the last line, which was never confirmed to anyone. Compaction writes a
//! new file and renames it over the old, so either is whole at every moment.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    ledger::{Cursor, Ledger},
    letter::{Letter, Record, StoredLine},
};
use crate::util::text::UTF8_BOM;

/// How many more obsolete lines than live ones are tolerated, so that a small file is not
/// rewritten on every acknowledgement.
const COMPACTION_SLACK: usize = 1000;

/// Where a line's JSON is in the file.
#[derive(Clone, Copy)]
struct Span {
    start: u64,
    length: usize,
}

/// A line that could not be read when the file was opened.
pub(super) enum BadLine {
    /// The last line, cut short by a crash.
    Torn { line: u64 },
    /// Any other line. It stays in the file.
    Damaged { line: u64, cause: String },
}

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    /// The file itself is replaced by compaction, so the lock is on another.
    lock: File,
    ledger: Ledger<Span>,
    /// Lines that cannot be read. They are kept for a person to fix.
    damaged: Vec<Span>,
    /// Readable lines in the file, live or obsolete.
    lines: usize,
    /// The length of the file's valid prefix.
    length: u64,
    /// The valid prefix does not end with a line break, or a failed write has left bytes after it.
    needs_repair: bool,
    unsynced: bool,
    /// The file as it was after this journal's last write.
    fingerprint: Option<Fingerprint>,
}

/// Enough of a file's metadata to detect that something else has changed or replaced it.
#[derive(PartialEq)]
struct Fingerprint {
    length: u64,
    modified: Option<SystemTime>,
    created: Option<SystemTime>,
}

impl Fingerprint {
    fn of(metadata: io::Result<fs::Metadata>) -> Option<Self> {
        let metadata = metadata.ok()?;
        Some(Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
            created: metadata.created().ok(),
        })
    }
}

impl BadLine {
    pub(super) fn report(self, path: &Path) {
        let path = path.display();
        match self {
            Self::Torn { line } => tracing::warn!(
                target: "tower_egress",
                event = "dead_letter_torn",
                %path,
                line,
                "skipped a torn last line"
            ),
            Self::Damaged { line, cause } => tracing::error!(
                target: "tower_egress",
                event = "dead_letter_damaged",
                %path,
                line,
                cause,
                "kept a line that cannot be read"
            ),
        }
    }
}

impl Journal {
    pub(super) fn open(path: &Path) -> io::Result<(Self, Vec<BadLine>)> {
        let file = owner_only().append(true).open(path)?;
        // Two names for one file must share one lock, and compaction must not replace a link.
        let path = fs::canonicalize(path)?;
        let lock = owner_only().open(with_suffix(&path, ".lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("it is already open, in this or another process")
            }
            TryLockError::Error(error) => error,
        })?;
        // The lock's last holder may have compacted in between.
        drop(file);
        let file = owner_only().append(true).open(&path)?;
        sync_directory(&path)?;
        let mut journal = Self {
            path,
            file,
            lock,
            ledger: Ledger::default(),
            damaged: Vec::new(),
            lines: 0,
            length: 0,
            needs_repair: false,
            unsynced: false,
            fingerprint: None,
        };
        let bad_lines = journal.read()?;
        journal.compact_if(0);
        journal.fingerprint = Fingerprint::of(journal.file.metadata());
        Ok((journal, bad_lines))
    }

    /// Reads the file again if a person has edited, replaced or moved it. Otherwise new letters
    /// would go to a file that no longer has a name.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        if self.fingerprint.is_some()
            && self.fingerprint == Fingerprint::of(fs::metadata(&self.path))
        {
            return Ok(());
        }
        tracing::debug!(target: "tower_egress", path = %self.path.display(), "reloading a dead-letter file that has changed");
        self.fingerprint = None;
        self.file = owner_only().append(true).open(&self.path)?;
        sync_directory(&self.path)?;
        let old = self.ledger.restart();
        self.damaged.clear();
        self.lines = 0;
        self.length = 0;
        self.needs_repair = false;
        match self.read() {
            Ok(bad_lines) => {
                self.ledger.inherit(&old);
                for bad_line in bad_lines {
                    bad_line.report(&self.path);
                }
                Ok(())
            }
            Err(error) => {
                self.ledger = old;
                Err(error)
            }
        }
    }

    /// Loads the whole file into the ledger, and returns the lines that cannot be read.
    fn read(&mut self) -> io::Result<Vec<BadLine>> {
        let mut bad_lines = Vec::new();
        let mut reader = BufReader::new(File::open(&self.path)?);
        let mut line = Vec::new();
        // The file is appended to, so it cannot be in another encoding than its new lines.
        let bom = encoding_rs::Encoding::for_bom(reader.fill_buf()?);
        if bom.is_some_and(|(encoding, _)| encoding != encoding_rs::UTF_8) {
            return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
        }
        for number in 1_u64.. {
            line.clear();
            if reader.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let mut json = line.trim_ascii_start();
            while let Some(rest) = json.strip_prefix(UTF8_BOM) {
                json = rest.trim_ascii_start();
            }
            let start = self.length + (line.len() - json.len()) as u64;
            let json = json.trim_ascii_end();
            let span = Span {
                start,
                length: json.len(),
            };
            self.needs_repair = !line.ends_with(b"\n");
            match StoredLine::parse(json) {
                _ if json.is_empty() => {}
                Ok(parsed) => self.apply(&parsed, span),
                Err(_) if self.needs_repair && is_torn(json) => {
                    bad_lines.push(BadLine::Torn { line: number });
                    break;
                }
                Err(cause) => {
                    bad_lines.push(BadLine::Damaged {
                        line: number,
                        cause,
                    });
                    self.damaged.push(span);
                }
            }
            self.length += line.len() as u64;
        }
        Ok(bad_lines)
    }

    fn apply(&mut self, line: &StoredLine, span: Span) {
        self.lines += 1;
        match line {
            StoredLine::Letter(record) => self.ledger.put(record, span),
            StoredLine::Ack { key, count } => self.ledger.ack(key, *count),
        }
    }

    fn append(&mut self, line: &StoredLine) -> io::Result<()> {
        let json = line.to_json().map_err(io::Error::other)?;
        if self.needs_repair {
            self.repair_tail()?;
        }
        // If the write fails partway, the next append removes what it wrote.
        self.needs_repair = true;
        self.unsynced = true;
        self.file.write_all(format!("{json}\n").as_bytes())?;
        self.needs_repair = false;

        let span = Span {
            start: self.length,
            length: json.len(),
        };
        self.apply(line, span);
        self.length += json.len() as u64 + 1;
        Ok(())
    }

    /// Truncates the file to its valid prefix, and ends that with a line break.
    fn repair_tail(&mut self) -> io::Result<()> {
        tracing::debug!(target: "tower_egress", length = self.length, "repairing the end of a dead-letter file");
        self.file.set_len(self.length)?;
        let Some(start) = self.length.checked_sub(1) else {
            return Ok(());
        };
        if self.bytes(Span { start, length: 1 })? != b"\n" {
            self.file.write_all(b"\n")?;
            self.length += 1;
        }
        Ok(())
    }

    fn bytes(&self, span: Span) -> io::Result<Vec<u8>> {
        let mut file = &self.file;
        let mut bytes = vec![0; span.length];
        file.seek(SeekFrom::Start(span.start))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn park(&mut self, mut record: Record) -> io::Result<()> {
        self.ledger.carry_over(&mut record);
        self.append(&StoredLine::Letter(Box::new(record)))
    }

    pub(super) fn ack(&mut self, key: String, count: u32) -> io::Result<()> {
        if self.ledger.is_current(&key, count) {
            self.append(&StoredLine::Ack { key, count })
        } else {
            Ok(())
        }
    }

    pub(super) fn claim(&mut self, cursor: &mut Cursor) -> io::Result<Option<Letter>> {
        let Some((&span, claim)) = self.ledger.claim(cursor) else {
            return Ok(None);
        };
        match StoredLine::parse(&self.bytes(span)?) {
            Ok(StoredLine::Letter(record)) => Letter::new(*record, claim)
                .map(Some)
                .map_err(io::Error::other),
            _ => Err(io::Error::other("it was changed while it was open")),
        }
    }

    /// Returns the number of letters.
    pub(super) fn len(&self) -> usize {
        self.ledger.len()
    }

    /// Returns the number of lines that cannot be read.
    pub(super) fn damaged(&self) -> usize {
        self.damaged.len()
    }

    /// Makes all that was appended durable.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.unsynced {
            self.file.sync_data()?;
            self.unsynced = false;
        }
        Ok(())
    }

    /// Compacts when most lines are obsolete, or all are.
    pub(super) fn compact_if_due(&mut self) {
        let live = self.ledger.len();
        let tolerated = if live == 0 {
            0
        } else {
            live + COMPACTION_SLACK
        };
        self.compact_if(tolerated);
        self.fingerprint = Fingerprint::of(self.file.metadata());
    }

    /// Compacts if more than `tolerated` lines are obsolete.
    ///
    /// A failure here loses nothing, so it is only reported.
    fn compact_if(&mut self, tolerated: usize) {
        let obsolete = self.lines - self.ledger.len();
        if obsolete <= tolerated {
            return;
        }
        tracing::debug!(target: "tower_egress", obsolete, live = self.ledger.len(), "compacting a dead-letter file");
        let temporary = with_suffix(&self.path, ".tmp");
        if let Err(error) = self.compact(&temporary) {
            tracing::warn!(
                target: "tower_egress",
                event = "dead_letter_compaction_failed",
                path = %self.path.display(),
                %error,
                "could not compact"
            );
            fs::remove_file(temporary).ok();
        }
        self.lines = self.ledger.len();
    }

    fn compact(&mut self, temporary: &Path) -> io::Result<()> {
        let file = owner_only().append(true).open(temporary)?;
        file.set_len(0)?;
        file.set_permissions(self.file.metadata()?.permissions())?;
        let live: Vec<_> = self.ledger.stored_mut().map(|span| *span).collect();
        let mut writer = BufWriter::new(&file);
        // At the very start of the file, a damaged line could be mistaken for a UTF-16 BOM.
        let prefix: &[u8] = if self.damaged.is_empty() { b"" } else { b"\n" };
        writer.write_all(prefix)?;
        for span in self.damaged.iter().chain(&live) {
            writer.write_all(&self.bytes(*span)?)?;
            writer.write_all(b"\n")?;
        }
        writer.into_inner()?.sync_all()?;
        fs::rename(temporary, &self.path)?;

        self.file = file;
        self.length = prefix.len() as u64;
        self.needs_repair = false;
        for span in self.damaged.iter_mut().chain(self.ledger.stored_mut()) {
            span.start = self.length;
            self.length += span.length as u64 + 1;
        }
        sync_directory(&self.path)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is being spawned shares the descriptor.
        self.lock.unlock().ok();
    }
}

/// Whether a line is the start of one of ours, or the zeros that a power cut can leave.
fn is_torn(json: &[u8]) -> bool {
    let written = json.split(|byte| *byte == 0).next().unwrap_or_default();
    serde_json::from_slice::<serde::de::IgnoredAny>(written).is_err_and(|error| error.is_eof())
}

/// Letters hold URLs and bodies, so a new file is for its owner alone.
fn owner_only() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Makes a file's name durable, where a directory can be synced.
fn sync_directory(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(directory) if cfg!(unix) => File::open(directory)?.sync_all(),
        _ => Ok(()),
    }
}
