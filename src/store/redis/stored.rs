//! How shared state is written: as a MessagePack map, which Lua's `cmsgpack` reads too.

use serde::{Serialize, de::DeserializeOwned};

pub(crate) trait Stored: Serialize + DeserializeOwned {
    fn encode(&self) -> Vec<u8> {
        // Writing plain structs to memory cannot fail.
        rmp_serde::to_vec_named(self).unwrap_or_default()
    }

    fn decode(stored: &[u8]) -> Result<Self, String> {
        rmp_serde::from_slice(stored).map_err(|error| error.to_string())
    }
}

impl<T: Serialize + DeserializeOwned> Stored for T {}
