//! Values that a user's layer keeps on the fleet's Redis.

use std::time::Duration;

use super::Redis;
use crate::{
    store::{KeyType, Script},
    util::time::FOREVER,
};

static BLOB: Script = Script::new(&[("blob", KeyType::Opaque)], include_str!("blob.lua"));

impl Redis {
    /// Returns what [`set`](Self::set) has stored under `name`, or `None` if there is nothing, or Redis
    /// is unavailable.
    pub async fn get(&self, name: &str) -> Option<Vec<u8>> {
        let reply = self.run(BLOB.call(name)).await?;
        reply.bytes("value").map(<[u8]>::to_vec)
    }

    /// Stores a value of your own for `lifetime`. Returns whether Redis has taken it.
    pub async fn set(&self, name: &str, value: Vec<u8>, lifetime: Duration) -> bool {
        let lifetime = lifetime.clamp(Duration::from_secs(1), FOREVER).as_secs();
        let call = BLOB
            .call(name)
            .bytes("value", value)
            .arg("lifetime", lifetime);
        self.run(call).await.is_some()
    }
}
