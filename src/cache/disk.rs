//! Entries in a SQLite file.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Result};
use tokio::{sync::Mutex, task::spawn_blocking};
use tower_egress::BoxError;

use super::key::Key;

const FILE: &str = "pages-v1.sqlite";

/// With a write-ahead log, a crash loses at most the latest entries. `used` counts up with each use.
const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS pages (key BLOB PRIMARY KEY, used INTEGER NOT NULL, entry BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS by_use ON pages (used);";
const GET: &str =
    "UPDATE pages SET used = (SELECT max(used) + 1 FROM pages) WHERE key = ?1 RETURNING entry";
const READ: &str = "SELECT entry FROM pages WHERE key = ?1";
const PUT: &str =
    "REPLACE INTO pages VALUES (?1, (SELECT coalesce(max(used), 0) + 1 FROM pages), ?2)";
const SIZE: &str = "SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
const EVICT: &str = "DELETE FROM pages WHERE used = (SELECT min(used) FROM pages)";

pub(super) struct Disk {
    database: Arc<Mutex<Database>>,
    has_warned: AtomicBool,
}

struct Database {
    connection: Connection,
    folder: PathBuf,
    max_bytes: u64,
}

impl Disk {
    pub(super) async fn open(folder: PathBuf, max_bytes: u64) -> Result<Self, BoxError> {
        let open = move || -> Result<_, BoxError> {
            fs::create_dir_all(&folder)?;
            let connection = match connect(&folder) {
                Err(error) if is_damage(&error) => start_afresh(&folder)?,
                opened => opened?,
            };
            Ok(Database {
                connection,
                folder,
                max_bytes,
            })
        };
        Ok(Self {
            database: Arc::new(Mutex::new(spawn_blocking(open).await??)),
            has_warned: AtomicBool::new(false),
        })
    }

    pub(super) async fn get(&self, key: Key) -> Option<Vec<u8>> {
        self.run(move |database| database.get(key)).await?
    }

    pub(super) async fn put(&self, key: Key, entry: Vec<u8>) {
        self.run(move |database| database.put(key, &entry)).await;
    }

    async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Database) -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let mut database = self.database.clone().lock_owned().await;
        let run = move || {
            let result = query(&database);
            if result.as_ref().is_err_and(is_damage) {
                // The old connection is closed first, since that removes its log.
                database.connection = Connection::open_in_memory()?;
                database.connection = start_afresh(&database.folder)?;
            }
            result
        };
        let result = spawn_blocking(run).await.ok()?;
        let had_warned = self.has_warned.fetch_or(result.is_err(), Relaxed);
        if let Some(error) = result.as_ref().err().filter(|_| !had_warned) {
            tracing::warn!(target: "tower_egress", event = "cache_failed", %error, "the cache has failed, so pages are fetched");
        }
        result.ok()
    }
}

impl Database {
    fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        let query = |sql| {
            self.connection
                .prepare_cached(sql)?
                .query_row([key], |row| row.get(0))
        };
        // On a full disk, the use cannot be noted, but the entry can still be read.
        query(GET).optional().or_else(|_| query(READ).optional())
    }

    fn put(&self, key: Key, entry: &[u8]) -> Result<()> {
        let connection = &self.connection;
        connection.prepare_cached(PUT)?.execute((key, entry))?;
        let size = || {
            connection
                .prepare_cached(SIZE)?
                .query_row([], |row| row.get::<_, i64>(0))
        };
        while size()? as u64 > self.max_bytes && connection.prepare_cached(EVICT)?.execute([])? > 0
        {
        }
        Ok(())
    }
}

fn connect(folder: &Path) -> Result<Connection> {
    let path = folder.join(FILE);
    // Pages can be private. SQLite gives its log the file's mode, and reports a file that cannot be made.
    let mut options = fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(&path).ok();
    let connection = Connection::open(path)?;
    connection.execute_batch(SCHEMA)?;
    Ok(connection)
}

fn start_afresh(folder: &Path) -> Result<Connection> {
    tracing::warn!(target: "tower_egress", event = "cache_reset", "the cache's file is damaged, and is replaced");
    for suffix in ["", "-wal", "-shm"] {
        // A file that cannot be removed fails the next step.
        fs::remove_file(folder.join(format!("{FILE}{suffix}"))).ok();
    }
    connect(folder)
}

fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(
        error.sqlite_error_code(),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
    )
}
