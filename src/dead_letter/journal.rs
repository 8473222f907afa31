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
    Letter,
    ledger::{Cursor, Ledger},
    record::{Line, Record},
};

/// Dead lines that are tolerated beyond the number of live ones.
const SLACK: usize = 1000;

/// Where a line's JSON is in the file.
#[derive(Clone, Copy)]
struct Span {
    start: u64,
    length: usize,
}

/// A line that could not be read when the file was opened.
pub(super) enum Flaw {
    Torn { line: u64 },
    Damaged { line: u64, cause: String },
}

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    /// The file itself is replaced by compaction, so the lock is on another.
    lock: File,
    ledger: Ledger<Span>,
    /// Lines that cannot be read. They are kept for a person to mend.
    damaged: Vec<Span>,
    lines: usize,
    /// The length of the file's good part.
    length: u64,
    /// The good part does not end with a line break, or a failed write has left bytes after it.
    ragged: bool,
    unsynced: bool,
    /// The file as this journal last left it.
    left: Option<Look>,
}

/// Enough of a file's metadata to tell that something else has changed or replaced it.
type Look = (u64, Option<SystemTime>, Option<SystemTime>);

fn look(metadata: io::Result<fs::Metadata>) -> Option<Look> {
    let metadata = metadata.ok()?;
    Some((
        metadata.len(),
        metadata.modified().ok(),
        metadata.created().ok(),
    ))
}

impl Flaw {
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
    pub(super) fn open(path: &Path) -> io::Result<(Self, Vec<Flaw>)> {
        let file = private().append(true).open(path)?;
        // Two names for one file must meet at one lock, and compaction must not replace a link.
        let path = fs::canonicalize(path)?;
        let lock = private().open(beside(&path, ".lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("it is already open, in this or another process")
            }
            TryLockError::Error(error) => error,
        })?;
        // The lock's last holder may have compacted in between.
        drop(file);
        let file = private().append(true).open(&path)?;
        sync_folder(&path)?;
        let (ledger, damaged) = Default::default();
        let mut journal = Self {
            path,
            file,
            lock,
            ledger,
            damaged,
            lines: 0,
            length: 0,
            ragged: false,
            unsynced: false,
            left: None,
        };
        let flaws = journal.read()?;
        journal.compact_if(0);
        journal.left = look(journal.file.metadata());
        Ok((journal, flaws))
    }

    /// Reads the file again if a person has edited, replaced or moved it. Otherwise new letters
    /// would go to a file that no longer has a name.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        if self.left.is_some() && self.left == look(fs::metadata(&self.path)) {
            return Ok(());
        }
        self.left = None;
        self.file = private().append(true).open(&self.path)?;
        sync_folder(&self.path)?;
        let old = self.ledger.restart();
        (self.damaged, self.lines, self.length, self.ragged) = Default::default();
        let flaws = self.read();
        match flaws {
            Ok(_) => self.ledger.inherit(&old),
            Err(_) => self.ledger = old,
        }
        flaws?.into_iter().for_each(|flaw| flaw.report(&self.path));
        Ok(())
    }

    fn read(&mut self) -> io::Result<Vec<Flaw>> {
        let mut flaws = Vec::new();
        let (mut reader, mut line) = (BufReader::new(File::open(&self.path)?), Vec::new());
        if matches!(reader.fill_buf()?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
        }
        for number in 1_u64.. {
            line.clear();
            if reader.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let mut json = line.trim_ascii_start();
            while let Some(rest) = json.strip_prefix(b"\xef\xbb\xbf") {
                json = rest.trim_ascii_start();
            }
            let start = self.length + (line.len() - json.len()) as u64;
            let json = json.trim_ascii_end();
            let span = Span {
                start,
                length: json.len(),
            };
            self.ragged = !line.ends_with(b"\n");
            match Line::parse(json) {
                _ if json.is_empty() => {}
                Ok(parsed) => self.apply(&parsed, span),
                Err(_) if self.ragged && is_torn(json) => {
                    flaws.push(Flaw::Torn { line: number });
                    break;
                }
                Err(cause) => {
                    flaws.push(Flaw::Damaged {
                        line: number,
                        cause,
                    });
                    self.damaged.push(span);
                }
            }
            self.length += line.len() as u64;
        }
        Ok(flaws)
    }

    fn apply(&mut self, line: &Line, span: Span) {
        self.lines += 1;
        match line {
            Line::Letter(record) => self.ledger.put(record, span),
            Line::Ack { key, count } => self.ledger.ack(key, *count),
        }
    }

    fn append(&mut self, line: &Line) -> io::Result<()> {
        let json = line.to_json().map_err(io::Error::other)?;
        if self.ragged {
            self.file.set_len(self.length)?;
            if self.length > 0
                && self.bytes(Span {
                    start: self.length - 1,
                    length: 1,
                })? != b"\n"
            {
                self.file.write_all(b"\n")?;
                self.length += 1;
            }
        }
        (self.ragged, self.unsynced) = (true, true);
        self.file.write_all(format!("{json}\n").as_bytes())?;
        self.apply(
            line,
            Span {
                start: self.length,
                length: json.len(),
            },
        );
        (self.ragged, self.length) = (false, self.length + json.len() as u64 + 1);
        Ok(())
    }

    fn bytes(&self, span: Span) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (&self.file, vec![0; span.length]);
        file.seek(SeekFrom::Start(span.start))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    }

    pub(super) fn park(&mut self, mut record: Record) -> io::Result<()> {
        self.ledger.succeed(&mut record);
        self.append(&Line::Letter(Box::new(record)))
    }

    pub(super) fn ack(&mut self, key: String, count: u32) -> io::Result<()> {
        if self.ledger.holds(&key, count) {
            self.append(&Line::Ack { key, count })
        } else {
            Ok(())
        }
    }

    pub(super) fn claim(&mut self, cursor: &mut Cursor) -> io::Result<Option<Letter>> {
        let Some((&span, claim)) = self.ledger.claim(cursor) else {
            return Ok(None);
        };
        match Line::parse(&self.bytes(span)?) {
            Ok(Line::Letter(record)) => Letter::new(*record, claim)
                .map(Some)
                .map_err(io::Error::other),
            _ => Err(io::Error::other("it was changed while it was open")),
        }
    }

    /// How many letters and how many damaged lines there are.
    pub(super) fn counts(&self) -> (usize, usize) {
        (self.ledger.len(), self.damaged.len())
    }

    /// Makes all that was appended durable.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.unsynced {
            self.file.sync_data()?;
            self.unsynced = false;
        }
        Ok(())
    }

    /// Compacts when most lines are dead, or all are.
    pub(super) fn tidy(&mut self) {
        let live = self.ledger.len();
        self.compact_if(if live == 0 { 0 } else { live + SLACK });
        self.left = look(self.file.metadata());
    }

    /// A failure here loses nothing, so it is only reported.
    fn compact_if(&mut self, tolerated: usize) {
        if self.lines - self.ledger.len() <= tolerated {
            return;
        }
        let temporary = beside(&self.path, ".tmp");
        if let Err(error) = self.compact(&temporary) {
            let (event, path) = ("dead_letter_compaction_failed", self.path.display());
            tracing::warn!(target: "tower_egress", event, %path, %error, "could not compact");
            fs::remove_file(temporary).ok();
        }
        self.lines = self.ledger.len();
    }

    fn compact(&mut self, temporary: &Path) -> io::Result<()> {
        let file = private().append(true).open(temporary)?;
        file.set_len(0)?;
        file.set_permissions(self.file.metadata()?.permissions())?;
        let live: Vec<_> = self.ledger.stored_mut().map(|span| *span).collect();
        let mut writer = BufWriter::new(&file);
        // At the very start of the file, a damaged line could be taken for UTF-16's mark.
        let lead: &[u8] = if self.damaged.is_empty() { b"" } else { b"\n" };
        writer.write_all(lead)?;
        for span in self.damaged.iter().chain(&live) {
            writer.write_all(&self.bytes(*span)?)?;
            writer.write_all(b"\n")?;
        }
        writer.into_inner()?.sync_all()?;
        fs::rename(temporary, &self.path)?;

        (self.file, self.length, self.ragged) = (file, lead.len() as u64, false);
        for span in self.damaged.iter_mut().chain(self.ledger.stored_mut()) {
            span.start = self.length;
            self.length += span.length as u64 + 1;
        }
        sync_folder(&self.path)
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
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Makes a file's name durable, where a folder can be synced.
fn sync_folder(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(folder) if cfg!(unix) => File::open(folder)?.sync_all(),
        _ => Ok(()),
    }
}
