//! Undoes a response's codings. Each can have any number of streams, and other bytes after them.

use std::io;

use bytes::{Buf, Bytes, BytesMut};

use super::{
    coding::{Coding, invalid},
    stream::{Format, Stream},
};

/// The most that a decoder writes in one step, and so the most that waits between two decoders.
const CHUNK_SIZE: usize = 32 << 10;

/// Decodes stacked codings.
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

/// The longest gzip header: its extra field can take 64 KiB.
const MAX_HEADER: usize = 128 << 10;

/// The most bytes that are ignored after a stream. A line break or a cache's comment is far less,
/// so more is likely to be a part of the content.
const MAX_STRAY: usize = 64 << 10;

pub(super) struct Decoder {
    coding: Coding,
    /// Its output is the input of another decoder.
    feeds_decoder: bool,
    state: State,
    input: BytesMut,
    /// The last step did nothing, and no input has come since.
    is_starved: bool,
    /// The format of the latest stream.
    format: Option<Format>,
    /// The bytes that have been ignored since that stream ended.
    stray: usize,
}

enum State {
    /// No stream has begun.
    Start,
    Header(Format),
    Decoding(Stream),
    /// A stream has ended, and these bytes should follow it.
    Trailer(Vec<u8>),
    /// Another stream may follow.
    Between,
    /// The remaining bytes are not a stream, and are ignored.
    Ignoring,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It has advanced, and written this many bytes, which may be none.
    Wrote(usize),
    NeedsInput,
}

impl Decoder {
    pub(super) fn new(coding: Coding, feeds_decoder: bool) -> Self {
        Self {
            coding,
            feeds_decoder,
            state: State::Start,
            input: BytesMut::new(),
            is_starved: true,
            format: None,
            stray: 0,
        }
    }

    pub(super) fn push(&mut self, input: &[u8]) {
        if !input.is_empty() {
            self.input.extend_from_slice(input);
            self.is_starved = false;
        }
    }

    pub(super) fn step(&mut self, output: &mut [u8]) -> io::Result<Step> {
        // zstd fails if it is called many times with nothing to do.
        if self.is_starved {
            return Ok(Step::NeedsInput);
        }
        let coding = self.coding;
        let step = self.advance(output);
        let step = step.map_err(|why| invalid(format!("its {coding} stream is corrupt: {why}")))?;
        self.is_starved = step == Step::NeedsInput;
        Ok(step)
    }

    /// Whether a stream has ended, and no other has begun.
    pub(super) fn is_complete(&self) -> bool {
        match self.state {
            State::Trailer(_) | State::Ignoring => true,
            State::Between if self.input.is_empty() => true,
            State::Between => {
                self.allows_stray_bytes() && !Format::is_part_of_magic(self.coding, &self.input)
            }
            State::Start | State::Header(_) | State::Decoding(_) => false,
        }
    }

    /// Fails if the input may not end here. A body with no bytes at all is an empty one.
    pub(super) fn finish(&self) -> io::Result<()> {
        let is_empty = matches!(self.state, State::Start) && self.input.is_empty();
        if is_empty || self.is_complete() {
            return Ok(());
        }
        Err(invalid(format!("its {} stream is incomplete", self.coding)))
    }

    fn advance(&mut self, output: &mut [u8]) -> io::Result<Step> {
        let mut written = 0;
        let next = match &mut self.state {
            State::Start => self.first_stream()?,
            &mut State::Header(format) => self.skip_header(format)?,
            State::Decoding(stream) => {
                let progress = stream.decode(&self.input, output)?;
                self.input.advance(progress.read);
                written = progress.written;
                if !progress.ended && (progress.read > 0 || written > 0) {
                    return Ok(Step::Wrote(written));
                }
                progress.ended.then(|| State::Trailer(stream.trailer()))
            }
            State::Trailer(expected) if self.input.len() < expected.len() => None,
            State::Trailer(expected) => {
                if self.input.split_to(expected.len()) != *expected {
                    return Err(invalid("the checksum does not match"));
                }
                Some(State::Between)
            }
            State::Between => self.next_stream()?,
            State::Ignoring => {
                self.ignore(self.input.len())?;
                None
            }
        };
        let Some(next) = next else {
            return Ok(Step::NeedsInput);
        };
        self.state = next;
        Ok(Step::Wrote(written))
    }

    fn first_stream(&self) -> io::Result<Option<State>> {
        if self.input.len() < Format::magic_length(self.coding) {
            return Ok(None);
        }
        let format = Format::by_magic(self.coding, &self.input)
            .or_else(|| Format::without_magic(self.coding))
            .ok_or_else(|| invalid("it does not start with the format's magic number"))?;
        Ok(Some(State::Header(format)))
    }

    fn skip_header(&mut self, format: Format) -> io::Result<Option<State>> {
        let start = &self.input[..self.input.len().min(MAX_HEADER)];
        let Some(length) = format.header_length(start) else {
            if start.len() == MAX_HEADER {
                return Err(invalid("its header has no end"));
            }
            return Ok(None);
        };
        tracing::trace!(target: "tower_egress", ?format, "a compressed stream begins");
        self.input.advance(length);
        self.format = Some(format);
        self.stray = 0;
        let stream = Stream::new(format, self.feeds_decoder)?;
        Ok(Some(State::Decoding(stream)))
    }

    fn next_stream(&mut self) -> io::Result<Option<State>> {
        let is_padding = |byte: &&u8| byte.is_ascii_whitespace() || **byte == 0;
        self.ignore(self.input.iter().take_while(is_padding).count())?;
        if self.input.len() < Format::magic_length(self.coding) {
            return Ok(None);
        }
        if !self.allows_stray_bytes() {
            return Err(invalid("other bytes follow its end"));
        }
        if let Some(format) = Format::by_magic(self.coding, &self.input) {
            return Ok(Some(State::Header(format)));
        }
        tracing::debug!(target: "tower_egress", coding = %self.coding, "ignoring bytes after a stream");
        Ok(Some(State::Ignoring))
    }

    /// With no magic number, the start of any text can pass for a short stream.
    fn allows_stray_bytes(&self) -> bool {
        self.format.is_some_and(Format::has_magic)
    }

    fn ignore(&mut self, count: usize) -> io::Result<()> {
        self.input.advance(count);
        self.stray = self.stray.saturating_add(count);
        if self.stray > MAX_STRAY {
            return Err(invalid(format!(
                "over {MAX_STRAY} other bytes follow its end"
            )));
        }
        Ok(())
    }
}
