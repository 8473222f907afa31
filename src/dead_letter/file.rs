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

/// Does its work on the journal, and gives back how to answer once that has been synced.
type Job = Box<dyn FnOnce(Result<&mut Journal, &io::Error>) -> Answer + Send>;
type Answer = Box<dyn FnOnce(Result<(), &io::Error>)>;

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
            let keep = |(open, flaws)| {
                *journal.lock() = Some(open);
                flaws
            };
            opened.send(Journal::open(&path).map(keep)).ok();
            serve(&journal, &inbox);
        };
        thread::Builder::new()
            .name("dead-letters".into())
            .spawn(run)
            .map_err(|error| queue.blame(&error))?;
        for flaw in queue.answer(opening).await? {
            flaw.report(&queue.path);
        }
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
        self.answer(answer).await
    }

    async fn answer<T>(&self, answer: oneshot::Receiver<io::Result<T>>) -> Result<T, String> {
        answer
            .await
            .map_err(|_| self.blame(&"its thread has ended"))?
            .map_err(|error| self.blame(&error))
    }

    fn blame(&self, cause: &dyn std::fmt::Display) -> String {
        format!("dead-letter file {}: {cause}", self.path.display())
    }
}

impl Drop for FileQueue {
    fn drop(&mut self) {
        // If the thread is at work, it closes the file when it is done.
        if let Some(mut journal) = self.journal.try_lock() {
            *journal = None;
        }
    }
}

/// All jobs that came during one sync share the next.
fn serve(journal: &Mutex<Option<Journal>>, inbox: &mpsc::Receiver<Job>) {
    while let Ok(first) = inbox.recv() {
        let mut guard = journal.lock();
        let Some(journal) = guard.as_mut() else {
            return;
        };
        let batch = std::iter::once(first).chain(inbox.try_iter().take(4096));
        let fresh = journal.refresh();
        let answers: Vec<_> = batch
            .map(|job| job(fresh.as_ref().map(|()| &mut *journal)))
            .collect();
        let synced = fresh.and_then(|()| journal.sync());
        if synced.is_ok() {
            journal.tidy();
        }
        drop(guard);
        answers
            .into_iter()
            .for_each(|answer| answer(synced.as_ref().copied()));
    }
}
