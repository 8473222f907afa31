//! Bytes in a dead letter's JSON.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

/// Stored as text if they are UTF-8, so that the file can be searched.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum StoredBytes {
    Text(String),
    Binary { base64: String },
}

impl From<&[u8]> for StoredBytes {
    fn from(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.to_owned()),
            Err(_) => Self::Binary {
                base64: STANDARD.encode(bytes),
            },
        }
    }
}

impl StoredBytes {
    pub(crate) fn decode(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::Text(text) => Ok(text.clone().into_bytes()),
            Self::Binary { base64 } => STANDARD
                .decode(base64)
                .map_err(|_| "it has bad base64".to_owned()),
        }
    }
}
