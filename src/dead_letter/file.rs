//! The thread that owns a dead-letter file, so that its I/O never blocks the runtime.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::journal::Journal;

/// The most jobs that join the first in one sync, so that a steady stream cannot delay it forever.
const MAX_BATCH: usize = 4096;

/// Does its work on the journal, and returns the callback that reports the result.
type Job = Box<dyn FnOnce(Result<&mut Journal, &io::Error>) -> Completion + Send>;
/// Called with the result of the sync that follows a job.
type Completion = Box<dyn FnOnce(Result<(), &io::Error>)>;

pub(super) struct FileQueue {
    path: PathBuf,
    jobs: mpsc::Sender<Job>,
    /// Emptied on drop, so that the file can be opened again at once.
    journal: Arc<Mutex<Option<Journal>>>,
}

impl FileQueue {
    pub(super) async fn open(path: PathBuf) -> Result<Self, String> {
        let (jobs, inbox) = mpsc::channel();
        let (opened, opening) = oneshot::channel();
        let queue = Self {
            path: path.clone(),
            jobs,
            journal: Arc::default(),
        };
        let journal = queue.journal.clone();
        let run = move || {
            let result = Journal::open(&path).map(|(open, bad_lines)| {
                *journal.lock() = Some(open);
                bad_lines
            });
            opened.send(result).ok();
            serve(&journal, &inbox);
        };
        thread::Builder::new()
            .name("dead-letters".into())
            .spawn(run)
            .map_err(|error| queue.describe(&error))?;
        // Reported here, so that the events are in the caller's span.
        for bad_line in queue.receive(opening).await? {
            bad_line.report(&queue.path);
        }
        tracing::debug!(target: "tower_egress", path = %queue.path.display(), "opened a dead-letter file");
        Ok(queue)
    }

    /// Runs `work`, and returns when what it wrote is durable.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Journal) -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |journal| {
            let copy = |error: &io::Error| io::Error::other(error.to_string());
            let result = journal.map_err(copy).and_then(work);
            Box::new(move |synced| {
                reply.send(synced.map_err(copy).and(result)).ok();
            })
        });
        self.jobs.send(job).ok();
        self.receive(answer).await
    }

    async fn receive<T>(&self, answer: oneshot::Receiver<io::Result<T>>) -> Result<T, String> {
        answer
            .await
            .map_err(|_| self.describe(&"its thread has ended"))?
            .map_err(|error| self.describe(&error))
    }

    fn describe(&self, cause: &dyn std::fmt::Display) -> String {
        format!("dead-letter file {}: {cause}", self.path.display())
    }
}

impl Drop for FileQueue {
    fn drop(&mut self) {
        // If the thread is busy, it closes the file when it is done.
        if let Some(mut journal) = self.journal.try_lock() {
            *journal = None;
        }
    }
}

/// Runs jobs with group commit: all that arrive during one sync share the next.
fn serve(journal: &Mutex<Option<Journal>>, inbox: &mpsc::Receiver<Job>) {
    while let Ok(first) = inbox.recv() {
        let mut guard = journal.lock();
        let Some(journal) = guard.as_mut() else {
            return;
        };
        let batch = std::iter::once(first).chain(inbox.try_iter().take(MAX_BATCH));
        let refreshed = journal.refresh();
        let completions: Vec<_> = batch
            .map(|job| job(refreshed.as_ref().map(|()| &mut *journal)))
            .collect();
        let synced = refreshed.and_then(|()| journal.sync());
        if synced.is_ok() {
            journal.compact_if_due();
        }
        drop(guard);
        for complete in completions {
            complete(synced.as_ref().copied());
        }
    }
}
