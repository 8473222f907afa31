//! The id of one generation of a session.

use std::fmt;

use siphasher::sip128::SipHasher24;

/// The id that the gateway sees for a session: 24 lower-case hex digits.
///
/// It depends on the session's name and generation alone, so it is the same in every process and
/// every release. Retiring a session increments its generation, which makes a new id and a new
/// exit. If one name is used in several places, all but the first have ids of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SessionId([u8; 12]);

impl SessionId {
    /// The id of a session's `generation`, counted from 0.
    ///
    /// It is the first 12 bytes of SipHash-2-4-128 over the name, keyed with `(generation, 0)`.
    pub fn new(name: &str, generation: u64) -> Self {
        let hash = SipHasher24::new_with_keys(generation, 0)
            .hash(name.as_bytes())
            .as_bytes();
        Self(std::array::from_fn(|at| hash[at]))
    }

    /// The id's first 16 digits as a number, for gateways that want a numeric id.
    pub fn to_u64(self) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|at| self.0[at]))
    }

    pub(super) fn announce_retirement(self, generation: u64, why: &dyn fmt::Display) {
        tracing::info!(
            target: "tower_egress",
            event = "session_retired",
            session = %self,
            generation,
            cause = %why,
            "session retired"
        );
    }
}

/// A precision shortens the id: `{:.8}` prints eight characters.
impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const DIGITS: &[u8; 16] = b"0123456789abcdef";
        let digits = |byte: u8| [byte >> 4, byte & 0xf].map(|half| DIGITS[usize::from(half)]);
        let text = self.0.map(digits);
        f.pad(str::from_utf8(text.as_flattened()).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SessionId({self})")
    }
}
