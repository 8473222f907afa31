//! Applies the rules to a body that is too long to hold, as it is streamed.

use std::sync::Arc;

use encoding_rs::{Decoder, Encoding, UTF_8};
use memchr::memmem::Finder;

use super::{Quoted, Rejection, Rule, RuleValues, block, block_unless};

pub(in crate::classify) struct StreamedRules {
    sets: Vec<Arc<RuleValues>>,
    /// The `require` texts that have not been found yet.
    missing: Vec<Arc<Rule<Finder<'static>>>>,
    length: usize,
    /// A text that spans two chunks starts within this many bytes of the first one's end.
    overlap: usize,
    /// The end of what has been searched: of the bytes, and of their text in another charset.
    bytes: Vec<u8>,
    text: Option<(Decoder, Vec<u8>)>,
}

impl StreamedRules {
    /// Fails if there is a validator, which would need the whole body.
    pub(in crate::classify) fn new(
        sets: Vec<Arc<RuleValues>>,
        charset: &'static Encoding,
        body_limit: usize,
    ) -> Result<Self, Rejection> {
        if sets.iter().any(|rules| rules.validate.is_some()) {
            return Err(Rejection::terminal(format_args!(
                "the validator needs the whole body, which is over `body_limit`, {body_limit} bytes"
            )));
        }
        let missing: Vec<_> = sets.iter().flat_map(|it| &it.require).cloned().collect();
        let required = missing.iter().map(|rule| rule.test.needle().len());
        let rejected = sets.iter().flat_map(|it| &it.reject.texts);
        let lengths = required.chain(rejected.map(|rule| rule.test.len()));
        let decoder = (charset != UTF_8).then(|| charset.new_decoder_with_bom_removal());
        Ok(Self {
            overlap: lengths.max().unwrap_or(0),
            sets,
            missing,
            length: 0,
            bytes: Vec::new(),
            text: decoder.map(|decoder| (decoder, Vec::new())),
        })
    }

    /// Searches the next chunk. Fails if it has a `reject` text.
    pub(in crate::classify) fn push(&mut self, chunk: &[u8]) -> Result<(), Rejection> {
        self.length = self.length.saturating_add(chunk.len());
        self.bytes.extend_from_slice(chunk);
        if let Some((decoder, text)) = &mut self.text {
            let room = decoder.max_utf8_buffer_length(chunk.len());
            let mut decoded = String::with_capacity(room.unwrap_or(0));
            // There is room for all of it.
            let _ = decoder.decode_to_string(chunk, &mut decoded, false);
            text.extend_from_slice(decoded.as_bytes());
        }
        let text = self.text.as_mut().map(|(_, text)| text);
        for window in text.into_iter().chain([&mut self.bytes]) {
            self.missing.retain(|rule| rule.test.find(window).is_none());
            for rejects in self.sets.iter().map(|rules| &rules.reject) {
                if let Some(index) = rejects.needles().first_in(window) {
                    return Err(block("reject", &Quoted(&rejects.texts[index].test)));
                }
            }
            *window = window.split_off(window.len().saturating_sub(self.overlap));
        }
        Ok(())
    }

    /// Judges the body once it has ended.
    pub(in crate::classify) fn finish(&self) -> Result<(), Rejection> {
        for rule in self.sets.iter().filter_map(|it| it.min_length.as_ref()) {
            block_unless(self.length >= rule.test, "min_length", &rule.test)?;
        }
        match self.missing.first() {
            Some(rule) => Err(block("require", &Quoted(rule.test.needle()))),
            None => Ok(()),
        }
    }
}
