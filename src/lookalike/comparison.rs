//! Compares a page from a cheap tier with the same URL from the dearest.
//!
//! Pages have parts that change with each request. So the cheap page must have the words that the
//! dearest tier is always shown, and if one answer leaves that in doubt, a second says which they are.

use std::collections::HashSet;

use super::Outline;

/// A cheap page may lack this many of those words, or this share of them, such as the time.
const FEW_WORDS: usize = 2;
const SMALL_SHARE: f64 = 0.01;
/// Two answers are the same page if they have this share of their words in common.
const SAME_PAGE: f64 = 0.7;

pub(super) enum Finding {
    Same,
    Different,
    Unsure,
}

/// The words of the dearest tier's latest answer.
#[derive(Default)]
pub(super) struct Comparison(Option<HashSet<u64>>);

impl Comparison {
    pub(super) fn hear(&mut self, cheap: &Outline, dear: &Outline) -> Finding {
        let words = &dear.vocabulary;
        let earlier = self.0.replace(words.clone());
        let has_all = |words: &HashSet<u64>| {
            let lacking = words.difference(&cheap.vocabulary).count();
            lacking <= FEW_WORDS.max((SMALL_SHARE * words.len() as f64) as usize)
        };
        if has_all(words) && is_same_page(words, &cheap.vocabulary) {
            return Finding::Same;
        }
        // One of the dearest tier's exits can be blocked too.
        let Some(earlier) = earlier.filter(|earlier| is_same_page(earlier, words)) else {
            return Finding::Unsure;
        };
        let lasting = &earlier & words;
        match has_all(&lasting) && is_same_page(&lasting, &cheap.vocabulary) {
            true => Finding::Same,
            false => Finding::Different,
        }
    }
}

fn is_same_page(one: &HashSet<u64>, other: &HashSet<u64>) -> bool {
    let common = one.intersection(other).count();
    (common + FEW_WORDS) as f64 >= SAME_PAGE * one.len().max(other.len()) as f64
}
