//! Real servers and child processes, on free loopback ports. Each ends with its value.

use std::{
    io::{BufRead, BufReader},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering::SeqCst},
    thread::sleep,
    time::Duration,
};

use tempfile::TempDir;

/// A port below the range that the system hands out, so that no client takes it meanwhile.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let start = 10_000 + (std::process::id() % 100) as u16 * 200;
    let mut ports = std::iter::repeat_with(|| start + NEXT.fetch_add(1, SeqCst));
    ports
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

pub struct Process {
    child: Child,
    output: Option<BufReader<ChildStdout>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| {
                panic!(
                    "cannot start {:?}: {error}; .ci/test installs it",
                    command.get_program()
                )
            });
        Self {
            output: child.stdout.take().map(BufReader::new),
            child,
        }
    }

    /// Starts a server, and waits until it listens.
    pub fn serve(command: &mut Command, port: u16) -> Self {
        let mut process = Self::spawn(command.stdout(Stdio::null()));
        for _ in 0..3000 {
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                return process;
            }
            assert_eq!(process.child.try_wait().unwrap(), None, "{command:?} ended");
            sleep(Duration::from_millis(10));
        }
        panic!("{command:?} never listened");
    }

    /// Runs this program again with `role` in its environment, for a test that needs a second
    /// process. Only the named test runs there; it finds its role with [`role`].
    pub fn myself(test: &str, role: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([test, "--exact", "--include-ignored", "--nocapture"]);
        Self::spawn(command.env("TEST_ROLE", role).stdout(Stdio::piped()))
    }

    /// What follows `say:` on the child's next line that has it.
    pub fn hear(&mut self) -> Option<String> {
        let mut lines = self.output.as_mut()?.lines().map_while(Result::ok);
        lines.find_map(|line| Some(line.split_once("say:")?.1.to_owned()))
    }

    pub fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.child.id());
        assert!(
            Command::new("sh")
                .args(["-c", &command])
                .status()
                .unwrap()
                .success()
        );
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn role() -> Option<String> {
    std::env::var("TEST_ROLE").ok()
}

pub struct RedisServer {
    pub port: u16,
    pub process: Process,
    command: Command,
    _folder: TempDir,
}

impl RedisServer {
    pub fn start() -> Self {
        Self::with(|_, port| vec![format!("--port {port}")])
    }

    /// `flags` is given the server's folder and port.
    pub fn with(flags: impl FnOnce(&std::path::Path, u16) -> Vec<String>) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let mut command = Command::new("redis-server");
        command
            .current_dir(&folder)
            .args(["--bind", "127.0.0.1", "--save", ""]);
        command.args(
            flags(folder.path(), port)
                .iter()
                .flat_map(|flag| flag.splitn(2, ' ')),
        );
        Self {
            port,
            process: Process::serve(&mut command, port),
            command,
            _folder: folder,
        }
    }

    /// A Sentinel that watches nothing.
    pub fn sentinel() -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let config = folder.path().join("sentinel.conf");
        std::fs::write(&config, format!("bind 127.0.0.1\nport {port}\n")).unwrap();
        let mut command = Command::new("redis-server");
        command.current_dir(&folder).arg(config).arg("--sentinel");
        Self {
            port,
            process: Process::serve(&mut command, port),
            command,
            _folder: folder,
        }
    }

    /// Three primaries that share the slots.
    pub fn cluster() -> [Self; 3] {
        let buses = [free_port(), free_port(), free_port()];
        let nodes = buses.map(|bus| {
            Self::with(|_, port| {
                vec![
                    format!("--port {port}"),
                    "--cluster-enabled yes".into(),
                    format!("--cluster-port {bus}"),
                ]
            })
        });
        for (at, (node, (first, last))) in nodes
            .iter()
            .zip([(0, 5000), (5001, 10_000), (10_001, 16_383)])
            .enumerate()
        {
            node.query::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {last}"));
            node.query::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", at + 1));
        }
        for node in &nodes[1..] {
            node.query::<()>(&format!(
                "CLUSTER MEET 127.0.0.1 {} {}",
                nodes[0].port, buses[0]
            ));
        }
        for _ in 0..600 {
            if nodes.iter().all(|node| {
                node.query::<String>("CLUSTER INFO")
                    .contains("cluster_state:ok")
            }) {
                return nodes;
            }
            sleep(Duration::from_millis(50));
        }
        panic!("the cluster never formed");
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> redis::Connection {
        redis::Client::open(self.url())
            .unwrap()
            .get_connection()
            .unwrap()
    }

    pub fn query<T: redis::FromRedisValue>(&self, words: &str) -> T {
        redis::Cmd::new()
            .arg(words.split(' ').collect::<Vec<_>>())
            .query(&mut self.connection())
            .unwrap()
    }

    /// How many times each command has run, in scripts too.
    pub fn calls(&self) -> Vec<(String, u64)> {
        let parse = |line: &str| {
            let (name, rest) = line.strip_prefix("cmdstat_")?.split_once(":calls=")?;
            Some((name.to_owned(), rest.split(',').next()?.parse().ok()?))
        };
        self.query::<String>("INFO commandstats")
            .lines()
            .filter_map(parse)
            .collect()
    }

    /// How many scripts have run.
    pub fn scripts(&self) -> u64 {
        self.calls()
            .iter()
            .filter(|(name, _)| name == "evalsha")
            .map(|(_, calls)| calls)
            .sum()
    }

    /// Kills it, and starts it again with no data.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::serve(&mut self.command, self.port);
    }
}
