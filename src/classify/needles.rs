//! Looks for any of several texts in one pass.

use aho_corasick::{AhoCorasick, BuildError, Input, MatchKind};
use memchr::memmem::Finder;

/// Up to this many texts, one `memmem` pass for each is faster than Aho-Corasick.
const MAX_SEPARATE: usize = 2;

/// The SIMD searcher stops at each place that starts like a text, going by this many bytes.
const FINGERPRINT: usize = 4;

#[derive(Debug)]
pub(super) enum Needles {
    Separate(Vec<Finder<'static>>),
    Combined(Combined),
}

impl Needles {
    pub(super) fn new<'a>(texts: impl Iterator<Item = &'a [u8]>) -> Self {
        let texts: Vec<_> = texts.collect();
        // Building fails only if the automaton would be too large.
        if texts.len() > MAX_SEPARATE
            && let Ok(combined) = Combined::new(&texts)
        {
            return Self::Combined(combined);
        }
        let finders = texts.iter().map(|text| Finder::new(text).into_owned());
        Self::Separate(finders.collect())
    }

    /// Returns the index of a text that `haystack` contains.
    pub(super) fn first_in(&self, haystack: &[u8]) -> Option<usize> {
        match self {
            Self::Separate(finders) => finders
                .iter()
                .position(|finder| finder.find(haystack).is_some()),
            Self::Combined(combined) => combined.first_in(haystack),
        }
    }
}

/// A search for all of the texts at once, behind a prefilter for their tails.
#[derive(Debug)]
pub(super) struct Combined {
    tails: AhoCorasick,
    texts: AhoCorasick,
}

impl Combined {
    fn new(texts: &[&[u8]]) -> Result<Self, BuildError> {
        // Leftmost matching lets aho-corasick use its SIMD searcher.
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostFirst);
        Ok(Self {
            tails: builder.build(texts.iter().map(|text| tail(text)))?,
            texts: builder.build(texts)?,
        })
    }

    fn first_in(&self, haystack: &[u8]) -> Option<usize> {
        let first_tail = self.tails.find(haystack)?.start();
        let earliest = first_tail.saturating_sub(self.texts.max_pattern_len());
        let found = self.texts.find(Input::new(haystack).range(earliest..))?;
        Some(found.pattern().as_usize())
    }
}

/// A phrase from just before its first space. Pages often have its first word, but seldom followed
/// by the second.
fn tail(text: &[u8]) -> &[u8] {
    let space = memchr::memchr(b' ', text).unwrap_or(0);
    let latest = text.len().saturating_sub(FINGERPRINT);
    &text[space.saturating_sub(FINGERPRINT / 2).min(latest)..]
}

#[cfg(test)]
mod tests {
    use super::Needles;

    #[test]
    fn finds_what_a_plain_search_finds() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut found = 0;
        for _ in 0..3000 {
            let count = rng.usize(1..7);
            let mut text = |lengths| -> Vec<u8> {
                let length = rng.usize(lengths);
                (0..length).map(|_| b"e zq"[rng.usize(..4)]).collect()
            };
            let texts: Vec<_> = (0..count).map(|_| text(3..9)).collect();
            let haystack = text(0..120);
            let contains = |text: &Vec<u8>| haystack.windows(text.len()).any(|part| part == text);
            let at = Needles::new(texts.iter().map(|text| &text[..])).first_in(&haystack);
            assert_eq!(at.is_some(), texts.iter().any(contains));
            assert!(at.is_none_or(|at| contains(&texts[at])));
            if at.is_some() {
                found += 1;
            }
        }
        assert!((500..2500).contains(&found), "{found}");
    }
}
