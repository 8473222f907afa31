//! One compressed stream: a gzip member, a zlib or raw deflate stream, or a zstd frame.
//!
//! The wrappers of deflate are read here, since flate2 cannot tell a stream that is cut short from
//! one that lacks only its checksum.

use std::io;

use adler2::Adler32;
use brotli::{BrotliDecompressStream, BrotliResult, BrotliState, enc::StandardAlloc};
use flate2::{Crc, Decompress, FlushDecompress, Status};
use memchr::memchr;
use zstd::stream::raw::{DParameter, Decoder as ZstdDecoder, Operation};

use super::coding::{Coding, invalid};

/// The magic number of gzip, and its one method (RFC 1952).
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const DEFLATE_METHOD: u8 = 8;
/// The length of a gzip header with no optional field.
const GZIP_FIXED_HEADER: usize = 10;
/// The flags of its optional fields.
const HAS_HEADER_CRC: u8 = 1 << 1;
const HAS_EXTRA: u8 = 1 << 2;
const HAS_NAME: u8 = 1 << 3;
const HAS_COMMENT: u8 = 1 << 4;

const ZLIB_HEADER: usize = 2;

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// zstd's window is filled only as far as its output is read, so up to 128 MiB is allowed, as by
/// curl. That does not apply to output that feeds another decoder, which is limited to RFC 9659's
/// 8 MiB.
const INNER_WINDOW_LOG: u32 = 23;

/// How a stream is wrapped, which its first bytes show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Gzip,
    Zlib,
    RawDeflate,
    Brotli,
    Zstd,
}

impl Format {
    /// How many bytes [`by_magic`](Self::by_magic) needs.
    pub(super) fn magic_length(coding: Coding) -> usize {
        match coding {
            Coding::Brotli => 1,
            Coding::Gzip | Coding::Deflate => 2,
            Coding::Zstd => 4,
        }
    }

    /// The format whose magic number `input` starts with, among those sent as `coding`.
    pub(super) fn by_magic(coding: Coding, input: &[u8]) -> Option<Self> {
        match (coding, input) {
            (Coding::Gzip | Coding::Deflate, _) if input.starts_with(&GZIP_MAGIC) => {
                Some(Self::Gzip)
            }
            (Coding::Gzip | Coding::Deflate, &[method, flags, ..]) => {
                is_zlib_header(method, flags).then_some(Self::Zlib)
            }
            (Coding::Zstd, _) if input.starts_with(&ZSTD_MAGIC) => Some(Self::Zstd),
            // A skippable frame.
            (Coding::Zstd, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Whether `input` is a gzip member or a zstd frame that was cut within its magic number.
    pub(super) fn is_part_of_magic(coding: Coding, input: &[u8]) -> bool {
        match coding {
            Coding::Gzip | Coding::Deflate => GZIP_MAGIC.starts_with(input),
            Coding::Zstd => ZSTD_MAGIC.starts_with(input),
            Coding::Brotli => false,
        }
    }

    /// The format with no magic number that is sent as `coding`.
    pub(super) fn without_magic(coding: Coding) -> Option<Self> {
        match coding {
            Coding::Deflate => Some(Self::RawDeflate),
            Coding::Brotli => Some(Self::Brotli),
            Coding::Gzip | Coding::Zstd => None,
        }
    }

    pub(super) fn has_magic(self) -> bool {
        !matches!(self, Self::RawDeflate | Self::Brotli)
    }

    /// The length of the header that the codec does not read, once all of it is in `input`.
    pub(super) fn header_length(self, input: &[u8]) -> Option<usize> {
        match self {
            Self::Gzip => gzip_header_length(input),
            Self::Zlib => Some(ZLIB_HEADER),
            Self::RawDeflate | Self::Brotli | Self::Zstd => Some(0),
        }
    }
}

/// RFC 1950: the method is deflate, the window is at most 32 KiB, and the pair is a multiple of 31.
fn is_zlib_header(method: u8, flags: u8) -> bool {
    method & 0x0f == DEFLATE_METHOD
        && method >> 4 <= 7
        && u16::from_be_bytes([method, flags]).is_multiple_of(31)
}

fn gzip_header_length(input: &[u8]) -> Option<usize> {
    let flags = *input.get(3)?;
    let mut rest = input.get(GZIP_FIXED_HEADER..)?;
    if flags & HAS_EXTRA != 0 {
        let (length, after) = rest.split_first_chunk()?;
        rest = after.get(usize::from(u16::from_le_bytes(*length))..)?;
    }
    for text in [HAS_NAME, HAS_COMMENT] {
        if flags & text != 0 {
            rest = &rest[memchr(0, rest)? + 1..];
        }
    }
    if flags & HAS_HEADER_CRC != 0 {
        rest = rest.get(size_of::<u16>()..)?;
    }
    Some(input.len() - rest.len())
}

pub(super) enum Stream {
    Deflate(Decompress, Checksum),
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Zstd(ZstdDecoder<'static>),
}

pub(super) enum Checksum {
    Gzip(Crc),
    Zlib(Adler32),
    None,
}

/// What one call of a codec did.
pub(super) struct Progress {
    pub(super) read: usize,
    pub(super) written: usize,
    pub(super) ended: bool,
}

impl Stream {
    pub(super) fn new(format: Format, feeds_decoder: bool) -> io::Result<Self> {
        let deflate = |checksum| Self::Deflate(Decompress::new(false), checksum);
        let alloc = StandardAlloc::default;
        Ok(match format {
            Format::Gzip => deflate(Checksum::Gzip(Crc::new())),
            Format::Zlib => deflate(Checksum::Zlib(Adler32::new())),
            Format::RawDeflate => deflate(Checksum::None),
            // The strict decoder refuses a window over 16 MiB.
            Format::Brotli => {
                Self::Brotli(Box::new(BrotliState::new_strict(alloc(), alloc(), alloc())))
            }
            Format::Zstd => {
                let mut codec = ZstdDecoder::new()?;
                if feeds_decoder {
                    codec.set_parameter(DParameter::WindowLogMax(INNER_WINDOW_LOG))?;
                }
                Self::Zstd(codec)
            }
        })
    }

    pub(super) fn decode(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Progress> {
        match self {
            Self::Deflate(codec, checksum) => {
                let progress = inflate(codec, input, output)?;
                match checksum {
                    Checksum::Gzip(crc) => crc.update(&output[..progress.written]),
                    Checksum::Zlib(adler) => adler.write_slice(&output[..progress.written]),
                    Checksum::None => {}
                }
                Ok(progress)
            }
            Self::Brotli(state) => {
                let mut read = 0;
                let mut written = 0;
                let result = BrotliDecompressStream(
                    &mut input.len(),
                    &mut read,
                    input,
                    &mut output.len(),
                    &mut written,
                    output,
                    &mut 0,
                    state,
                );
                if matches!(result, BrotliResult::ResultFailure) {
                    return Err(invalid("invalid brotli data"));
                }
                Ok(Progress {
                    read,
                    written,
                    ended: matches!(result, BrotliResult::ResultSuccess),
                })
            }
            Self::Zstd(codec) => {
                let status = codec.run_on_buffers(input, output)?;
                Ok(Progress {
                    read: status.bytes_read,
                    written: status.bytes_written,
                    ended: status.remaining == 0,
                })
            }
        }
    }

    /// The bytes that should follow the stream, once it has ended.
    pub(super) fn trailer(&self) -> Vec<u8> {
        match self {
            Self::Deflate(_, Checksum::Gzip(crc)) => {
                [crc.sum().to_le_bytes(), crc.amount().to_le_bytes()].concat()
            }
            Self::Deflate(_, Checksum::Zlib(adler)) => adler.checksum().to_be_bytes().to_vec(),
            _ => Vec::new(),
        }
    }
}

fn inflate(codec: &mut Decompress, input: &[u8], output: &mut [u8]) -> io::Result<Progress> {
    let read_before = codec.total_in();
    let written_before = codec.total_out();
    let status = codec.decompress(input, output, FlushDecompress::None)?;
    Ok(Progress {
        read: (codec.total_in() - read_before) as usize,
        written: (codec.total_out() - written_before) as usize,
        ended: status == Status::StreamEnd,
    })
}
