//! A connection to one Redis or to a cluster.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, ErrorKind, FromRedisValue, ProtocolVersion,
    PushInfo, PushKind, RedisError, RedisResult, ServerErrorKind, TlsCertificates, Value,
    aio::MultiplexedConnection, cluster::ClusterClient, cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
};

use super::worker::Worker;
use crate::store::{Call, Reply};

/// Where Redis is. It holds the password, so it has no `Debug`.
pub(super) struct Target {
    pub(super) address: ConnectionInfo,
    pub(super) certificates: Option<TlsCertificates>,
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn open(target: &Target, worker: &Arc<Worker>) -> RedisResult<Self> {
        let tcp = TcpSettings::default().set_nodelay(true);
        let settings = target
            .address
            .redis_settings()
            .clone()
            .set_protocol(ProtocolVersion::RESP3);
        let address = target
            .address
            .clone()
            .set_redis_settings(settings)
            .set_tcp_settings(tcp.clone());
        let client = match target.certificates.clone() {
            Some(certificates) => Client::build_with_tls(address.clone(), certificates)?,
            None => Client::open(address.clone())?,
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(waker(Arc::downgrade(worker)));
        let mut single = client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(without_login)?;
        let channel = format!("{}{}", worker.channels, worker.name);

        // Unlike INFO, HELLO is open to every user.
        let mut hello: HashMap<String, Value> =
            redis::cmd("HELLO").query_async(&mut single).await?;
        let mode = String::from_redis_value(hello.remove("mode").unwrap_or(Value::Nil));
        match mode.as_deref() {
            Ok("cluster") => {}
            Ok("sentinel") => {
                let why = "it is a Sentinel; use the address of the primary that it watches";
                return Err((ErrorKind::InvalidClientConfig, why).into());
            }
            _ => {
                // A failed subscription is not an error: without wake-ups, waiters ask twice a
                // second.
                single.subscribe(channel).await.ok();
                return Ok(Self::Single(single));
            }
        }
        let mut builder = ClusterClient::builder([address])
            .use_protocol(ProtocolVersion::RESP3)
            .tcp_settings(tcp)
            .push_sender(waker(Arc::downgrade(worker)));
        if let Some(certificates) = target.certificates.clone() {
            builder = builder.certs(certificates);
        }
        let mut cluster = builder.build()?.get_async_connection().await?;
        cluster.subscribe(channel).await.ok();
        Ok(Self::Cluster(cluster))
    }

    pub(super) async fn eval(
        &mut self,
        worker: &Worker,
        keys: &[String],
        call: &Call,
    ) -> RedisResult<Reply> {
        let (text, sha) = call.script.compiled.get_or_init(|| {
            let text = [include_str!("prelude.lua"), call.script.source].concat();
            let sha = redis::Script::new(&text).get_hash().to_owned();
            (text, sha)
        });
        let command = |name: &str, script: &str| {
            let mut command = redis::cmd(name);
            command
                .arg(script)
                .arg(keys.len())
                .arg(keys)
                .arg(&call.args);
            command.arg("channels").arg(&worker.channels);
            command.arg("lease").arg(worker.lease.as_secs_f64());
            command
        };
        let reply = match self.query(&command("EVALSHA", sha)).await {
            // Unlike SCRIPT LOAD, EVAL needs only the node that has the keys, and one round trip.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.query(&command("EVAL", text)).await
            }
            other => other,
        };
        reply.map(Reply)
    }

    /// In a cluster, this goes to every primary.
    pub(super) async fn ping(&mut self) -> RedisResult<()> {
        self.query::<Value>(&redis::cmd("PING")).await.map(drop)
    }

    async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }
}

/// A server quotes the arguments of a command that it does not know, and HELLO's hold the password.
fn without_login(error: RedisError) -> RedisError {
    if !error.to_string().contains("unknown command") {
        return error;
    }
    let why = "it does not know HELLO, as Redis 6.2 and later do";
    (ErrorKind::RESP3NotSupported, why).into()
}

/// Hands the messages on the worker's channel to it.
fn waker(worker: Weak<Worker>) -> impl Fn(PushInfo) -> Result<(), ()> + Send + Sync + 'static {
    move |push| {
        let worker = worker.upgrade().ok_or(())?;
        if let (PushKind::Message, [_, Value::BulkString(message)]) = (push.kind, &push.data[..]) {
            worker.deliver(&String::from_utf8_lossy(message));
        }
        Ok(())
    }
}

/// Why a call has no reply.
pub(super) enum Failure {
    /// The script itself failed, which says nothing about other keys.
    Script(String),
    /// The server is unusable for now.
    Server(String),
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        let text = error.to_string();
        let in_script = text.contains("user_script") || text.contains("WRONGTYPE");
        let forbidden = ["ACL", "NOPERM", "executing the script"]
            .iter()
            .any(|sign| text.contains(sign));
        if in_script && !forbidden && !is_outage(&error) {
            Self::Script(text)
        } else {
            Self::Server(text)
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Script(cause) | Self::Server(cause)) = self;
        f.write_str(cause)
    }
}

/// Whether the failure is temporary, rather than a configuration error.
pub(super) fn is_outage(error: &RedisError) -> bool {
    const CODES: [&str; 7] = [
        "LOADING",
        "BUSY",
        "OOM",
        "READONLY",
        "MISCONF",
        "MASTERDOWN",
        "NOREPLICAS",
    ];
    // Redis 6 wraps a script's error in text of its own, which hides the code.
    const TEXTS: [&str; 6] = [
        "unreachable",
        "No route to host",
        "max number of clients",
        "OOM",
        "READONLY",
        "MISCONF",
    ];
    let text = error.to_string();
    // A TCP proxy with no server behind it accepts a connection, and then drops it.
    error.is_connection_dropped()
        || error.is_connection_refusal()
        || error.is_timeout()
        || error.is_cluster_error()
        || error.code().is_some_and(|code| CODES.contains(&code))
        || TEXTS.iter().any(|cause| text.contains(cause))
}
