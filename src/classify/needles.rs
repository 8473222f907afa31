//! Looks for any of several texts in one pass.

use aho_corasick::{AhoCorasick, Input, MatchKind};
use memchr::memmem::Finder;

/// How many of a pattern's first bytes aho-corasick's SIMD searcher goes by.
const LEAD: usize = 4;

#[derive(Debug)]
pub(super) struct Needles {
    finders: Vec<Finder<'static>>,
    /// Finds each text's tail, which starts at the offset given. Two texts do without: a pass for
    /// each is faster.
    tails: Option<(AhoCorasick, Vec<usize>)>,
}

impl Needles {
    pub(super) fn new<'a>(texts: impl Iterator<Item = &'a [u8]>) -> Self {
        let finders: Vec<_> = texts.map(|text| Finder::new(text).into_owned()).collect();
        let texts = || finders.iter().map(Finder::needle);
        let build = || {
            let offsets: Vec<_> = texts().map(rarest_lead).collect();
            // Leftmost matching is what lets the crate use its SIMD searcher.
            let automaton = AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostFirst)
                .build(texts().zip(&offsets).map(|(text, at)| &text[*at..]));
            Some((automaton.ok()?, offsets))
        };
        Self {
            tails: (finders.len() > 2).then(build).flatten(),
            finders,
        }
    }

    /// The index of a text that `haystack` holds.
    pub(super) fn first_in(&self, haystack: &[u8]) -> Option<usize> {
        let mut finders = self.finders.iter();
        let Some((automaton, offsets)) = &self.tails else {
            return finders.position(|finder| finder.find(haystack).is_some());
        };
        let mut from = 0;
        while from < haystack.len() {
            let tail = automaton.find(Input::new(haystack).range(from..))?.start();
            let whole = finders.clone().zip(offsets).position(|(finder, offset)| {
                tail.checked_sub(*offset)
                    .is_some_and(|start| haystack[start..].starts_with(finder.needle()))
            });
            if whole.is_some() {
                return whole;
            }
            from = tail + 1;
        }
        None
    }
}

/// Where in `text` the bytes that are least likely to be in an ordinary page start.
///
/// The searcher stops wherever it meets a pattern's lead, and a phrase's first word is usually a
/// common one. Bytes on both sides of a space are met only where two words meet.
fn rarest_lead(text: &[u8]) -> usize {
    const COMMONEST_FIRST: &[u8] = b" etaoinsrlhdcumpfgwybv";
    let rarity =
        |byte: &u8| memchr::memchr(*byte, COMMONEST_FIRST).unwrap_or(COMMONEST_FIRST.len());
    let score = |lead: &[u8]| {
        let joins_words = lead[1..LEAD - 1].contains(&b' ');
        lead.iter().map(rarity).sum::<usize>() + 40 * usize::from(joins_words)
    };
    let leads = text.windows(LEAD).enumerate().rev();
    leads
        .max_by_key(|(_, lead)| score(lead))
        .map_or(0, |(at, _)| at)
}

#[cfg(test)]
mod tests {
    use super::Needles;

    #[test]
    fn finds_what_a_plain_search_finds() {
        let mut dice = fastrand::Rng::with_seed(7);
        let mut found = 0;
        for _ in 0..3000 {
            let count = dice.usize(1..7);
            let mut text = |lengths| -> Vec<u8> {
                let length = dice.usize(lengths);
                (0..length).map(|_| b"e zq"[dice.usize(..4)]).collect()
            };
            let texts: Vec<_> = (0..count).map(|_| text(3..9)).collect();
            let haystack = text(0..120);
            let holds = |text: &Vec<u8>| haystack.windows(text.len()).any(|part| part == text);
            let at = Needles::new(texts.iter().map(|text| &text[..])).first_in(&haystack);
            assert_eq!(at.is_some(), texts.iter().any(holds));
            assert!(at.is_none_or(|at| holds(&texts[at])));
            found += usize::from(at.is_some());
        }
        assert!((500..2500).contains(&found), "{found}");
    }
}
