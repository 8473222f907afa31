//! A route's latest results.

use std::collections::VecDeque;

use super::evidence::Failure;

const SUCCESS: char = '0';
const FAILURE: char = '1';

/// One character for each result, oldest first, as it is stored on Redis.
#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(transparent))]
pub(super) struct Window(String);

impl Window {
    pub(super) fn len(&self) -> u32 {
        self.0.len() as u32
    }

    pub(super) fn failures(&self) -> u32 {
        self.0.bytes().filter(|byte| *byte == FAILURE as u8).count() as u32
    }

    pub(super) fn has_failure(&self) -> bool {
        memchr::memchr(FAILURE as u8, self.0.as_bytes()).is_some()
    }

    pub(super) fn has_success(&self) -> bool {
        self.0.contains(SUCCESS)
    }

    /// Adds a result, and forgets the oldest beyond `size`.
    pub(super) fn push(&mut self, failed: bool, size: u32) {
        self.0.push(if failed { FAILURE } else { SUCCESS });
        while self.len() > size {
            self.0.remove(0);
        }
    }

    /// Takes back the latest failure.
    pub(super) fn pop_failure(&mut self) {
        if let Some(index) = self.0.rfind(FAILURE) {
            self.0.remove(index);
        }
    }
}

/// The cause that most of these failures have. Of equals, it is the latest.
pub(super) fn commonest_cause(failures: &VecDeque<Failure>) -> String {
    let times = |failure: &&Failure| {
        let alike = failures.iter().filter(|other| other.cause == failure.cause);
        alike.count()
    };
    let commonest = failures.iter().max_by_key(times);
    commonest.map_or_else(String::new, |failure| failure.cause.clone())
}
