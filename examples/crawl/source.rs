//! Streams jobs from a file or the dead letters. Those that are read ahead wait on disk.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    thread,
};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use http::Request;
use tokio::sync::mpsc;
use tower_egress::{Backlog, BoxError, DeadLetterQueue, dead_letter::Letter};

use crate::{
    jobs::{Job, Line},
    resume::Finished,
};

/// How many jobs the reader may be ahead of the backlog.
const READ_AHEAD: usize = 256;

pub type Source = mpsc::Receiver<Result<Entry, String>>;

pub enum Entry {
    Line(Line),
    Letter(Box<Letter>),
}

/// Reads on a thread of its own, since the file may be a pipe that blocks.
pub fn file(path: &Path) -> io::Result<Source> {
    let mut file = BufReader::new(File::open(path)?);
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let path = path.to_owned();
    let (sender, source) = mpsc::channel(READ_AHEAD);
    thread::spawn(move || {
        let send = |line| sender.blocking_send(Ok(Entry::Line(line))).is_ok();
        if let Err(error) = read_lines(&mut file, &path, send) {
            let why = format!("{}: {error}", path.display());
            sender.blocking_send(Err(why)).ok();
        }
    });
    Ok(source)
}

/// Reads UTF-8, or UTF-16 by its byte order mark, until `send` returns false.
fn read_lines(file: &mut impl BufRead, path: &Path, send: impl Fn(Line) -> bool) -> io::Result<()> {
    let start = file.fill_buf()?;
    let is_utf16 = Encoding::for_bom(start).is_some_and(|(encoding, _)| encoding != UTF_8);
    // A CR at the very end may be half of a CRLF.
    let has_bare_cr = start.trim_ascii_end().contains(&b'\r') && !start.contains(&b'\n');
    let line_end = if has_bare_cr { b'\r' } else { b'\n' };
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .build(file);

    for (bytes, number) in BufReader::new(decoded).split(line_end).zip(1_u64..) {
        let bytes = bytes?;
        let text = String::from_utf8_lossy(&bytes);
        // Files that were joined have a byte order mark at the start of each.
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        let is_bad_utf16 = is_utf16 && text.contains(char::REPLACEMENT_CHARACTER);
        let line = Line {
            source: format!("{}, line {number}", path.display()),
            text: text.to_owned(),
            is_malformed: is_bad_utf16 || str::from_utf8(&bytes).is_err(),
        };
        if !send(line) {
            break;
        }
    }
    Ok(())
}

pub fn replay(queue: &DeadLetterQueue) -> Source {
    let mut replay = queue.replay();
    let (sender, source) = mpsc::channel(READ_AHEAD);
    tokio::spawn(async move {
        while let Some(letter) = replay.next().await.transpose() {
            let entry = letter.map(|letter| Entry::Letter(Box::new(letter)));
            let entry = entry.map_err(|error| error.to_string());
            if sender.send(entry).await.is_err() {
                break;
            }
        }
    });
    source
}

/// A job in the backlog. Millions may wait, so a line is kept on disk.
pub enum Waiting {
    Line { offset: u64 },
    Letter(Box<Letter>),
}

/// Turns entries into jobs, by way of the backlog.
pub struct Spool {
    /// A temporary file of JSON lines, which has no name.
    file: File,
    folder: PathBuf,
    finished: Finished,
}

impl Spool {
    /// Jobs that are `finished` are skipped.
    pub fn new(finished: Finished) -> Result<Self, BoxError> {
        let folder = std::env::temp_dir();
        let file = tempfile::tempfile_in(&folder).map_err(crate::in_file(&folder))?;
        Ok(Self {
            file,
            folder,
            finished,
        })
    }

    /// Returns whether the job was added.
    pub fn add(&mut self, entry: Entry, backlog: &mut Backlog<Waiting>) -> Result<bool, BoxError> {
        let (request, waiting) = match entry {
            Entry::Letter(letter) => (letter.request(), Waiting::Letter(letter)),
            Entry::Line(line) => {
                let job = Job::from_line(&line);
                if self.finished.take(&job) {
                    return Ok(false);
                }
                let offset = self.write(&line).map_err(crate::in_file(&self.folder))?;
                let request = job.request.unwrap_or_else(|_| Request::default());
                (request, Waiting::Line { offset })
            }
        };
        backlog.push(&request, waiting);
        Ok(true)
    }

    pub fn load(&mut self, waiting: Waiting) -> Result<Job, BoxError> {
        Ok(match waiting {
            Waiting::Letter(letter) => Job::from_letter(*letter),
            Waiting::Line { offset } => {
                let line = self.read(offset).map_err(crate::in_file(&self.folder))?;
                Job::from_line(&line)
            }
        })
    }

    fn write(&mut self, line: &Line) -> io::Result<u64> {
        let mut json = serde_json::to_vec(line)?;
        json.push(b'\n');
        let offset = self.file.seek(SeekFrom::End(0))?;
        self.file.write_all(&json)?;
        Ok(offset)
    }

    fn read(&mut self, offset: u64) -> io::Result<Line> {
        self.file.seek(SeekFrom::Start(offset))?;
        let mut json = String::new();
        BufReader::new(&self.file).read_line(&mut json)?;
        Ok(serde_json::from_str(&json)?)
    }
}
