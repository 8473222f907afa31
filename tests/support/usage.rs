//! What this process holds. A binary that asks for its heap must install [`ALLOCATOR`].

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

pub type Allocator = &'static StatsAlloc<System>;

pub const ALLOCATOR: Allocator = &INSTRUMENTED_SYSTEM;

/// Bytes that are allocated.
pub fn heap() -> f64 {
    let stats = ALLOCATOR.stats();
    assert!(
        stats.allocations > 0,
        "the counting allocator is not installed"
    );
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}

/// Open files and sockets.
pub fn descriptors() -> usize {
    std::fs::read_dir("/dev/fd").unwrap().count()
}

pub fn tasks() -> usize {
    tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks()
}
