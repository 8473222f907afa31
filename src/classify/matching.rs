//! Matches the texts, paths and content types that rules name.

use aho_corasick::{AhoCorasick, MatchKind};
use memchr::memmem::Finder;
use percent_encoding::percent_decode_str;

/// Up to this many texts, one `memmem` pass for each is faster than Aho-Corasick.
const MAX_SEPARATE: usize = 2;

/// Looks for any of several texts in one pass.
#[derive(Debug)]
pub(super) enum Needles {
    Separate(Vec<Finder<'static>>),
    Combined(AhoCorasick),
}

impl Needles {
    pub(super) fn new<'a>(texts: impl Iterator<Item = &'a [u8]>) -> Self {
        let texts: Vec<_> = texts.collect();
        // Leftmost matching lets aho-corasick use its SIMD searcher.
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostFirst);
        // Building fails only if the automaton would be too large.
        if texts.len() > MAX_SEPARATE
            && let Ok(combined) = builder.build(&texts)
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
            Self::Combined(combined) => Some(combined.find(haystack)?.pattern().as_usize()),
        }
    }
}

/// Whether a path matches any of the patterns, however either is percent-encoded.
pub(super) fn any_matches_path(patterns: &[String], path: &str) -> bool {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy();
    let path = decode(path);
    patterns.iter().any(|it| matches(&decode(it), &path))
}

/// Whether all of `text` matches `pattern`, in which `*` stands for any characters.
pub(super) fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, pattern)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let Some(text) = text
        .strip_prefix(first)
        .and_then(|it| it.strip_suffix(last))
    else {
        return false;
    };
    let rest = middle
        .split('*')
        .try_fold(text, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some()
}

pub(super) fn check_path(key: &str, pattern: &str) -> Result<(), String> {
    if pattern.starts_with(['/', '*']) && !pattern.contains(['?', '#']) {
        return Ok(());
    }
    Err(format!(
        "`{key}` {pattern:?} must start with / or *, and have no query: write \"/products/*\""
    ))
}

pub(super) fn check_content_type(pattern: &str) -> Result<(), String> {
    if pattern.contains(['/', '*']) && !pattern.contains([';', ',', ' ']) {
        return Ok(());
    }
    Err(format!(
        "`content_type` {pattern:?} must be one type with no parameters: write \"text/html\""
    ))
}

#[cfg(test)]
mod tests {
    use super::{Needles, matches};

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

    #[test]
    fn a_star_stands_for_any_characters_and_the_rest_must_match_whole() {
        for (pattern, text, expected) in [
            ("/a", "/a", true),
            ("/a", "/ab", false),
            ("/a*", "/a", true),
            ("*.png", "/a/b.png", true),
            ("/a*a", "/a", false),
            ("/*/p/**.html", "/de/p/1.html", true),
            ("/*b*c*", "/cb", false),
        ] {
            assert_eq!(matches(pattern, text), expected, "{pattern} on {text}");
        }
    }
}
