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

/// The jobs that have a result of `ok` or `terminal`.
#[derive(Default)]
pub struct Finished {
    /// How many results each job has, since a list can hold a job twice. Hashes save memory.
    counts: HashMap<u64, u32>,
    hasher: RandomState,
}

#[derive(Deserialize)]
struct Outcome {
    url: String,
    /// A replayed letter's result has none, and is matched by its URL.
    job: Option<String>,
    outcome: String,
}

impl Finished {
    /// Returns whether the job has a result, and consumes that result so that no other job matches
    /// it.
    pub fn take(&mut self, job: &Job) -> bool {
        for name in job.id.iter().chain([&job.url]) {
            if let Some(count @ 1..) = self.counts.get_mut(&self.hasher.hash_one(name)) {
                *count -= 1;
                return true;
            }
        }
        false
    }

    fn add(&mut self, result: Outcome) {
        if matches!(&*result.outcome, "ok" | "terminal") {
            let key = self.hasher.hash_one(result.job.unwrap_or(result.url));
            *self.counts.entry(key).or_default() += 1;
        }
    }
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
