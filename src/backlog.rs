//! Chooses which job of a long list to start next, so that no slow host holds up the others.

use std::collections::{BTreeSet, HashMap, VecDeque};

use http::Request;
use smol_str::SmolStr;

use crate::util::{
    host::{Host, without_www},
    opaque_debug,
};

/// The most jobs that wait, so that an endless source cannot exhaust memory.
const MAX_WAITING: usize = 4_000_000;

/// Jobs that have not been started, shared out fairly among their hosts.
///
/// A plain limit on concurrent jobs, such as `buffer_unordered`, fills up with those of the slowest
/// host. A backlog also keeps `target` jobs running, but each host can always start its equal share
/// of that number. So a host that comes late in the list is served at once.
///
/// ```
/// use tower_egress::Backlog;
///
/// let mut backlog = Backlog::new(2);
/// let mut running = Vec::new();
/// for url in ["http://slow.example/1", "http://slow.example/2", "http://slow.example/3", "http://shop.example/"] {
///     backlog.push(&http::Request::get(url).body(())?, url);
///     running.extend(backlog.start());
/// }
/// let (url, started) = running.pop().unwrap();
/// assert_eq!(url, "http://shop.example/");
/// backlog.finish(started);
/// # Ok::<(), http::Error>(())
/// ```
///
/// A host's jobs start in order. A started job is never preempted, so more than `target` can be
/// running for a while: about `target * (1 + ln(target))` at the very most. Up to four million jobs
/// wait, so keep `T` small, such as a row's id or an offset in a file.
pub struct Backlog<T> {
    target: usize,
    hosts: HashMap<SmolStr, HostJobs<T>>,
    /// The hosts that have a job waiting, by how many they have under way.
    candidates: BTreeSet<(usize, SmolStr)>,
    under_way: usize,
    waiting: usize,
}

opaque_debug!(Backlog<T>);

struct HostJobs<T> {
    waiting: VecDeque<T>,
    under_way: usize,
}

/// A job that a [`Backlog`] counts as under way, until this is passed to [`Backlog::finish`].
#[derive(Debug)]
#[must_use = "the job counts as under way until this is passed to `Backlog::finish`"]
pub struct StartedJob(SmolStr);

impl<T> Backlog<T> {
    /// Creates a backlog that keeps `target` jobs under way, or one if that is 0.
    pub fn new(target: usize) -> Self {
        Self {
            target: target.max(1),
            hosts: HashMap::new(),
            candidates: BTreeSet::new(),
            under_way: 0,
            waiting: 0,
        }
    }

    /// Returns whether to read another job from the source. It is false while `target` hosts have
    /// jobs, or too many jobs wait.
    pub fn has_room(&self) -> bool {
        self.hosts.len() < self.target && self.waiting < MAX_WAITING
    }

    /// Adds a job for the host of `request`.
    pub fn push<B>(&mut self, request: &Request<B>, job: T) {
        let host = Host::of(request);
        let name = SmolStr::new(without_www(host.as_str()).unwrap_or(host.as_str()));
        let host = self.hosts.entry(name.clone()).or_insert_with(|| HostJobs {
            waiting: VecDeque::new(),
            under_way: 0,
        });
        host.waiting.push_back(job);
        self.waiting += 1;
        self.candidates.insert((host.under_way, name));
    }

    /// Takes the next job of the host with the fewest under way, if it may start now.
    pub fn start(&mut self) -> Option<(T, StartedJob)> {
        let (fewest, _) = self.candidates.first()?;
        let share = self.target / self.hosts.len().max(1);
        if self.under_way >= self.target && *fewest >= share {
            return None;
        }
        let (_, name) = self.candidates.pop_first()?;
        let host = self.hosts.get_mut(&name)?;
        let job = host.waiting.pop_front()?;
        host.under_way += 1;
        self.under_way += 1;
        self.waiting -= 1;
        if !host.waiting.is_empty() {
            self.candidates.insert((host.under_way, name.clone()));
        }
        Some((job, StartedJob(name)))
    }

    /// Counts a job as ended, so that another can start.
    pub fn finish(&mut self, StartedJob(name): StartedJob) {
        let Some(host) = self.hosts.get_mut(&name).filter(|it| it.under_way > 0) else {
            return;
        };
        self.candidates.remove(&(host.under_way, name.clone()));
        host.under_way -= 1;
        self.under_way -= 1;
        if !host.waiting.is_empty() {
            self.candidates.insert((host.under_way, name));
        } else if host.under_way == 0 {
            self.hosts.remove(&name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds jobs for one host, and returns those that start meanwhile.
    fn feed(backlog: &mut Backlog<usize>, host: &str, count: usize) -> Vec<(usize, StartedJob)> {
        let request = Request::get(format!("http://{host}/")).body(()).unwrap();
        for job in 0..count {
            backlog.push(&request, job);
        }
        std::iter::from_fn(|| backlog.start()).collect()
    }

    #[test]
    fn a_late_host_gets_its_share_and_the_early_one_shrinks_to_its_own() {
        let mut backlog = Backlog::new(12);
        let slow = feed(&mut backlog, "slow.test", 100);
        assert_eq!(slow.len(), 12);
        assert_eq!(feed(&mut backlog, "SLOW.test:80", 1).len(), 0);
        assert_eq!(feed(&mut backlog, "b.test", 100).len(), 6);
        assert_eq!(feed(&mut backlog, "c.test", 100).len(), 4);

        let mut next = Vec::new();
        for (_, started) in slow {
            backlog.finish(started);
            next.extend(backlog.start().map(|(job, _)| job));
        }
        assert_eq!(next, [12, 13, 14, 15]);
    }

    #[test]
    fn reading_stops_at_the_target_of_hosts_and_ended_hosts_are_forgotten() {
        let mut backlog = Backlog::new(3);
        let hosts = ["a.test", "b.test", "c.test"];
        let started = hosts.map(|host| feed(&mut backlog, host, 1));
        assert!(!backlog.has_room());
        for (_, started) in started.into_iter().flatten() {
            backlog.finish(started);
        }
        assert!(backlog.has_room() && backlog.hosts.is_empty());
    }
}
