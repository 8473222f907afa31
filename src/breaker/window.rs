//! A route's latest results.

use super::evidence::Failure;

const SUCCESS: char = '0';
const FAILURE: char = '1';

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(from = "String", into = "String"))]
pub(super) struct Window {
    /// One character for each result, oldest first, as it is stored on Redis.
    results: String,
    failures: u32,
}

impl From<String> for Window {
    fn from(results: String) -> Self {
        let failures = results.matches(FAILURE).count() as u32;
        Self { results, failures }
    }
}

impl From<Window> for String {
    fn from(window: Window) -> Self {
        window.results
    }
}

impl Window {
    pub(super) fn len(&self) -> u32 {
        self.results.len() as u32
    }

    pub(super) fn failures(&self) -> u32 {
        self.failures
    }

    pub(super) fn has_failure(&self) -> bool {
        self.failures > 0
    }

    pub(super) fn has_success(&self) -> bool {
        self.results.contains(SUCCESS)
    }

    /// Adds a result, and forgets the oldest beyond `size`.
    pub(super) fn push(&mut self, failed: bool, size: u32) {
        self.results.push(if failed { FAILURE } else { SUCCESS });
        self.failures += u32::from(failed);
        while self.len() > size {
            if self.results.remove(0) == FAILURE {
                self.failures -= 1;
            }
        }
    }

    /// Removes the latest failure.
    pub(super) fn pop_failure(&mut self) {
        if let Some(index) = self.results.rfind(FAILURE) {
            self.results.remove(index);
            self.failures -= 1;
        }
    }
}

/// The most common cause among these failures. Ties go to the latest.
pub(super) fn commonest_cause<'a>(failures: impl Iterator<Item = &'a Failure> + Clone) -> String {
    let times = |failure: &&Failure| {
        let alike = failures
            .clone()
            .filter(|other| other.cause == failure.cause);
        alike.count()
    };
    let commonest = failures.clone().max_by_key(times);
    commonest.map_or_else(String::new, |failure| failure.cause.clone())
}

#[cfg(test)]
mod tests {
    use super::Window;

    #[test]
    fn the_count_of_failures_follows_the_results() {
        let mut window = Window::from("1011".to_owned());
        assert_eq!(window.failures(), 3);
        window.push(false, 4);
        assert_eq!(window.failures(), 2);
        window.push(true, 4);
        assert_eq!(window.failures(), 3);
        window.pop_failure();
        assert_eq!(window.failures(), 2);
        assert_eq!(String::from(window), "110");
    }
}
