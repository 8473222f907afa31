//! Reads the results of earlier runs, so that this one can add to them.

use std::{
    collections::HashMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, BufReader, Write},
    path::Path,
};

use serde::Deserialize;

use crate::jobs::Job;

/// The jobs that must not be sent again.
#[derive(Default)]
pub struct Finished {
    /// The jobs that were fetched, or failed for good.
    ended: Counts,
    /// The jobs that failed after the site may have acted on them.
    applied: Counts,
}

/// How many results each job has, since a list can hold a job twice. Hashes save memory.
#[derive(Default)]
struct Counts {
    by_hash: HashMap<u64, u32>,
    hasher: RandomState,
}

#[derive(Deserialize)]
struct Outcome {
    url: String,
    /// A replayed letter's result has none, and is matched by its URL.
    job: Option<String>,
    outcome: String,
    permanent: Option<bool>,
    applied: Option<bool>,
}

impl Finished {
    /// Returns whether the job has such a result, and consumes that result so that no other job
    /// matches it.
    pub fn take(&mut self, job: &Job) -> bool {
        self.ended.take(job) || (job.is_unsafe_to_repeat() && self.applied.take(job))
    }

    /// A line that does not say what may have happened is taken to mean that it has.
    fn add(&mut self, result: Outcome) {
        let has_ended = match &*result.outcome {
            "ok" | "not_modified" | "redirect" => true,
            "terminal" => result.permanent != Some(false),
            _ => false,
        };
        let name = result.job.unwrap_or(result.url);
        if has_ended {
            self.ended.add(&name);
        } else if result.applied != Some(false) {
            self.applied.add(&name);
        }
    }
}

impl Counts {
    fn add(&mut self, name: &str) {
        *self.by_hash.entry(self.hasher.hash_one(name)).or_default() += 1;
    }

    fn take(&mut self, job: &Job) -> bool {
        for name in job.id.iter().chain([&job.url]) {
            if let Some(count @ 1..) = self.by_hash.get_mut(&self.hasher.hash_one(name)) {
                *count -= 1;
                return true;
            }
        }
        false
    }
}

/// Opens a file for the results of a new run. One that has results already is refused.
pub fn create(path: &Path) -> io::Result<File> {
    let out = File::options().create(true).append(true).open(path)?;
    let metadata = out.metadata()?;
    if metadata.is_file() && metadata.len() > 0 {
        let why = "it is not empty: add to it with --resume, or name another file";
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, why));
    }
    Ok(out)
}

/// Opens the results for appending. A last line that a crash has torn is removed.
pub fn open(path: &Path) -> io::Result<(File, Finished)> {
    let mut out = File::options().create(true).append(true).open(path)?;
    let mut finished = Finished::default();
    if !out.metadata()?.is_file() {
        return Ok((out, finished));
    }
    let mut earlier = BufReader::new(File::open(path)?);
    let mut line = Vec::new();
    let mut length = 0;
    for number in 1_u64.. {
        line.clear();
        if earlier.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let is_whole = line.ends_with(b"\n");
        let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        match serde_json::from_slice(json) {
            Ok(result) => finished.add(result),
            Err(_) if json.trim_ascii().is_empty() => {}
            Err(error) if !is_whole && error.is_eof() => {
                File::options().write(true).open(path)?.set_len(length)?;
                break;
            }
            Err(_) => eprintln!(
                "crawl: {}, line {number}: ignored: it is not a result",
                path.display()
            ),
        }
        if !is_whole {
            out.write_all(b"\n")?;
            break;
        }
        length += line.len() as u64;
    }
    Ok((out, finished))
}
