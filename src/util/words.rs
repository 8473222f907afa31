//! Searches short texts one machine word (eight bytes) at a time. On so few bytes, calling `memchr`
//! costs more than the search.

const WORD: usize = size_of::<u64>();
/// Most tags, and most texts between them, end within this many words.
const NEARBY_WORDS: usize = 4;
/// The bit in which an ASCII letter's two cases differ.
const CASE_BIT: u8 = 0x20;

/// As `memchr`, for a byte that is usually near the start.
pub(crate) fn find_nearby(byte: u8, text: &[u8]) -> Option<usize> {
    let (words, _) = text.as_chunks::<WORD>();
    for (index, word) in words.iter().take(NEARBY_WORDS).enumerate() {
        let matches = mark_zeros(u64::from_le_bytes(*word) ^ repeat(byte));
        if matches != 0 {
            return Some(index * WORD + (matches.trailing_zeros() / u8::BITS) as usize);
        }
    }
    memchr::memchr(byte, text)
}

/// Whether `text` has a lower-case `letter` in either case, or is too short for the fast check.
pub(crate) fn may_have(letter: u8, text: &[u8]) -> bool {
    let has_letter = |word: &[u8; WORD]| {
        let lower_case = u64::from_le_bytes(*word) | repeat(CASE_BIT);
        mark_zeros(lower_case ^ repeat(letter)) != 0
    };
    let (words, _) = text.as_chunks();
    text.last_chunk().is_none_or(has_letter) || words.iter().any(has_letter)
}

/// The usual test for a zero byte. The lowest bit that is set in the result lies in the first one.
fn mark_zeros(word: u64) -> u64 {
    word.wrapping_sub(repeat(1)) & !word & repeat(0x80)
}

fn repeat(byte: u8) -> u64 {
    u64::from_le_bytes([byte; WORD])
}

#[cfg(test)]
mod tests {
    use super::{WORD, find_nearby, may_have};

    #[test]
    fn finds_what_a_plain_search_finds() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let text: Vec<u8> = (0..rng.usize(..60)).map(|_| rng.u8(..)).collect();
            let letter = rng.lowercase() as u8;
            let first = text.iter().position(|byte| *byte == letter);
            assert_eq!(find_nearby(letter, &text), first);
            let has_letter = text.to_ascii_lowercase().contains(&letter);
            assert_eq!(may_have(letter, &text), has_letter || text.len() < WORD);
        }
    }
}
