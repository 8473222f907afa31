//! Saves a sample of the responses that were refused, for `--refused`.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Mutex,
};

use tower_egress::retry::Refused;

const PER_HOST_AND_RULE: u32 = 3;
/// With the two bounds above and below, the folder stays under a gigabyte.
const MAX_KINDS: usize = 300;
const MAX_FILE_SIZE: usize = 1 << 20;
const MAX_NAME_LENGTH: usize = 80;

pub struct Samples {
    folder: PathBuf,
    /// How many have been saved under each name.
    counts: Mutex<HashMap<String, u32>>,
}

impl Samples {
    pub fn create(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            counts: Mutex::default(),
        })
    }

    pub fn save(&self, page: &Refused<'_>) {
        let verdict = page.verdict();
        let host = file_name(page.uri().host().unwrap_or_default());
        let status = verdict.status().map_or(0, u16::from);
        let name = format!("{host}-{status}-{}", file_name(verdict.rule()));
        let Some(number) = self.next_number(&name) else {
            return;
        };
        let mut sample = page.redacted();
        sample.truncate(MAX_FILE_SIZE);
        // The writes are few and small, so they may block.
        let path = self.folder.join(format!("{name}-{number}.txt"));
        if let Err(error) = fs::write(&path, sample) {
            tracing::warn!("{}: {error}", path.display());
        }
    }

    fn next_number(&self, name: &str) -> Option<u32> {
        let mut counts = self.counts.lock().ok()?;
        if counts.len() >= MAX_KINDS && !counts.contains_key(name) {
            return None;
        }
        let count = counts.entry(name.to_owned()).or_default();
        *count = count.saturating_add(1);
        Some(*count).filter(|count| *count <= PER_HOST_AND_RULE)
    }
}

fn file_name(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.join("-").chars().take(MAX_NAME_LENGTH).collect()
}
