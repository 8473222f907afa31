//! Holds bodies until they are written, within one bound on the memory that they take together.

use std::io::{self, Read, Seek};

use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::{
    fs::File,
    io::AsyncWriteExt,
    sync::{Semaphore, SemaphorePermit},
};
use tower_egress::{Error, stack::ResponseBody};

/// A permit for each byte in memory. What does not fit goes to a temporary file: a body that waited
/// for room would hold its connection, and could time out.
static MEMORY: Semaphore = Semaphore::const_new(32 << 20);

#[derive(Default)]
pub struct Download {
    start: Vec<(Bytes, Option<SemaphorePermit<'static>>)>,
    rest: Option<File>,
}

impl Download {
    pub async fn read(mut body: ResponseBody) -> Result<Self, Error> {
        let mut download = Self::default();
        while let Some(frame) = body.frame().await {
            if let Ok(chunk) = frame?.into_data() {
                download.push(chunk).await.map_err(not_stored)?;
            }
        }
        if let Some(file) = &mut download.rest {
            file.flush().await.map_err(not_stored)?;
        }
        Ok(download)
    }

    async fn push(&mut self, chunk: Bytes) -> io::Result<()> {
        if let Some(file) = &mut self.rest {
            return file.write_all(&chunk).await;
        }
        let permit = MEMORY.try_acquire_many(chunk.len() as u32).ok();
        // If connections have taken every file descriptor, memory is better than a lost page.
        if permit.is_none()
            && let Ok(file) = tempfile::tempfile()
        {
            return self.rest.insert(file.into()).write_all(&chunk).await;
        }
        // A chunk can keep a much larger read buffer alive, so it is copied.
        self.start.push((Bytes::copy_from_slice(&chunk), permit));
        Ok(())
    }

    pub async fn into_bytes(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for (chunk, _permit) in self.start {
            bytes.extend_from_slice(&chunk);
        }
        if let Some(file) = self.rest {
            let mut file = file.into_std().await;
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }
}

fn not_stored(error: io::Error) -> Error {
    let why = format!("cannot keep the body in a temporary file: {error}");
    Error::refused(tower_egress::ErrorKind::Storage, why)
}
