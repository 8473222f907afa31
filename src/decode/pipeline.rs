//! Decodes stacked codings.

use std::io;

use bytes::Bytes;

use super::{
    coding::Coding,
    decoder::{Decoder, Step},
};

/// The most that a decoder writes in one step, and so the most that waits between two decoders.
const CHUNK_SIZE: usize = 32 << 10;

pub(super) struct Pipeline {
    /// The first reads the wire, and the last writes the content.
    decoders: Vec<Decoder>,
    scratch: Box<[u8]>,
}

pub(super) enum Output {
    Content(Bytes),
    /// A decoder has advanced, with no content yet.
    Working,
    NeedsInput,
}

impl Pipeline {
    pub(super) fn new(codings: Vec<Coding>) -> Self {
        let count = codings.len();
        let decoder = |(index, coding)| Decoder::new(coding, index + 1 < count);
        Self {
            decoders: codings.into_iter().enumerate().map(decoder).collect(),
            scratch: vec![0; CHUNK_SIZE].into(),
        }
    }

    pub(super) fn push(&mut self, input: &[u8]) {
        if let Some(first) = self.decoders.first_mut() {
            first.push(input);
        }
    }

    /// Advances the last decoder that can, so that none gets input before it needs it.
    pub(super) fn step(&mut self) -> io::Result<Output> {
        for index in (0..self.decoders.len()).rev() {
            let Step::Wrote(count) = self.decoders[index].step(&mut self.scratch)? else {
                continue;
            };
            let written = &self.scratch[..count];
            match self.decoders.get_mut(index + 1) {
                Some(next) => next.push(written),
                None if count > 0 => return Ok(Output::Content(Bytes::copy_from_slice(written))),
                None => {}
            }
            return Ok(Output::Working);
        }
        Ok(Output::NeedsInput)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.decoders.iter().all(Decoder::is_complete)
    }

    /// Fails if the input may not end here.
    pub(super) fn finish(&self) -> io::Result<()> {
        self.decoders.iter().try_for_each(Decoder::finish)
    }
}
