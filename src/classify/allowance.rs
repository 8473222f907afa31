//! How much of a body may be read: the host's largest response, and the account's spending cap.

use http::{header::TRANSFER_ENCODING, response::Parts};

use crate::{
    Class, Error, Party, Verdict,
    gateway::{
        meter::{EncodedBytes, EncodedLength, content_length},
        pass::BodyMeter,
    },
};

const MIB: u64 = 1 << 20;

pub(super) struct Allowance {
    max_response: u64,
    read: u64,
    /// The length that the head states, for a body that is not being decoded.
    stated: Option<u64>,
    /// Set if the body is being decoded. The gateway bills what comes over the wire.
    encoded: Option<EncodedBytes>,
    /// How much of the body has been charged.
    charged: u64,
    meter: Option<BodyMeter>,
}

impl Allowance {
    pub(super) fn new(head: &mut Parts, has_body: bool, max_response: u64) -> Self {
        // Chunks take precedence over a length.
        let has_length = has_body && !head.headers.contains_key(TRANSFER_ENCODING);
        Self {
            max_response,
            read: 0,
            stated: content_length(&head.headers).filter(|_| has_length),
            encoded: head.extensions.get().cloned(),
            charged: 0,
            meter: head.extensions.remove(),
        }
    }

    /// Fails if a body that has ended is shorter than its head says.
    pub(super) fn check_complete(&self) -> Result<(), Error> {
        match self.stated {
            Some(stated) if self.read < stated => {
                let why = format!("it ended after {} of its {stated} bytes", self.read);
                Err(Error::judged(Verdict::transport(why)))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the head declares a body that is too long.
    pub(super) fn check_declared(&self, head: &Parts) -> Result<(), Error> {
        match declared_length(head) {
            Some(length) if length > self.max_response => Err(self.too_long(length)),
            _ => Ok(()),
        }
    }

    /// Counts bytes that have been read, and fails if they are too many.
    pub(super) fn take(&mut self, count: usize) -> Result<(), Error> {
        self.read = self.read.saturating_add(count as u64);
        let on_wire = self.encoded.as_ref().map_or(self.read, EncodedBytes::get);
        if let Some(meter) = &self.meter {
            meter.add(on_wire - self.charged);
        }
        self.charged = on_wire;
        if self.read > self.max_response {
            return Err(self.too_long(self.read));
        }
        Ok(())
    }

    /// The bytes that have come over the wire.
    pub(super) fn received(&self) -> u64 {
        self.charged
    }

    /// Fails if the spending cap has been reached.
    pub(super) fn check_spend(&self) -> Result<(), Error> {
        self.meter.as_ref().map_or(Ok(()), BodyMeter::check)
    }

    fn too_long(&self, length: u64) -> Error {
        let max = self.max_response;
        tracing::debug!(target: "tower_egress", length, max, "a response is too long");
        let mut why = format!("the body has {length} bytes or more, and `max_response` is {max}");
        if max >= MIB && max.is_multiple_of(MIB) {
            why += &format!(", or {} MiB", max / MIB);
        }
        Error::judged(Verdict::new(Class::Terminal, Party::Site, why))
    }
}

/// The length on the wire that a head declares.
pub(super) fn declared_length(head: &Parts) -> Option<u64> {
    let encoded = head.extensions.get().map(|EncodedLength(length)| *length);
    encoded.or_else(|| content_length(&head.headers))
}
