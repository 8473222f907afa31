//! Any file opens or is refused, and opening and replaying it loses nothing.
#![no_main]

use std::path::Path;

use tower_egress::DeadLetterQueue;

/// The keys that are due, how many letters there are, and how many damaged lines.
async fn read(path: &Path) -> Option<(Vec<String>, usize, usize)> {
    let queue = DeadLetterQueue::file(path).await.ok()?;
    let (mut replay, mut keys) = (queue.replay().include_applied(true), Vec::new());
    while let Some(letter) = replay.next().await.unwrap() {
        assert_eq!(letter.request::<Vec<u8>>().uri(), letter.uri());
        keys.push(letter.key().to_owned());
    }
    let counts = (queue.len().await.unwrap(), queue.damaged().await.unwrap());
    Some((keys, counts.0, counts.1))
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let (path, copy) = (folder.path().join("first"), folder.path().join("second"));
    std::fs::write(&path, file).unwrap();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().build().unwrap().block_on(async {
        let first = read(&path).await;
        std::fs::copy(&path, &copy).unwrap();
        assert_eq!(first, read(&copy).await);
    });
});
