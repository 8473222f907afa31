//! A connection to one Redis or to a cluster.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, ErrorKind, FromRedisValue, ProtocolVersion,
    PushInfo, PushKind, RedisError, RedisResult, ServerErrorKind, TlsCertificates, Value,
    aio::MultiplexedConnection, cluster::ClusterClient, cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
};

use tokio::time::Instant;

use super::{Inner, held::LEASE};
use crate::{
    store::{Call, Reply},
    util::time::seconds,
};

/// How long one attempt to connect may take. No request waits for it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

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
    /// Gives `inner` a connection that answers. It succeeds if that runs scripts and takes writes too.
    pub(super) async fn establish(target: &Target, inner: &Arc<Inner>) -> RedisResult<()> {
        let establish = async {
            // A cluster connection reconnects by itself, and knows more nodes than the URL names.
            let cluster = inner
                .connection
                .read()
                .clone()
                .filter(|c| matches!(c, Self::Cluster(_)));
            let mut connection = match cluster {
                Some(cluster) => cluster,
                None => Self::open(target, inner).await?,
            };
            connection.ping().await?;
            *inner.connection.write() = Some(connection.clone());
            let key = format!("{}:{{worker:{}}}:alive", inner.prefix, inner.worker);
            let check = LEASE
                .call("")
                .arg("operation", "check")
                .arg("id", &inner.worker);
            let asked = Instant::now();
            let reply = connection.eval(inner, &[key], &check).await?;
            inner.clock.set(reply.number("now"), asked);
            Ok(())
        };
        let timed_out = |_| std::io::Error::from(std::io::ErrorKind::TimedOut);
        tokio::time::timeout(CONNECT_TIMEOUT, establish)
            .await
            .map_err(timed_out)?
    }

    async fn open(target: &Target, inner: &Arc<Inner>) -> RedisResult<Self> {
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
            .set_push_sender(waker(Arc::downgrade(inner)));
        let mut single = client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(without_login)?;
        let channel = format!("{}{}", inner.channels, inner.worker);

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
                // A failed subscription is no error: without wake-ups, waiters ask twice a second.
                single.subscribe(channel).await.ok();
                return Ok(Self::Single(single));
            }
        }
        let mut builder = ClusterClient::builder([address])
            .use_protocol(ProtocolVersion::RESP3)
            .tcp_settings(tcp)
            .push_sender(waker(Arc::downgrade(inner)));
        if let Some(certificates) = target.certificates.clone() {
            builder = builder.certs(certificates);
        }
        let mut cluster = builder.build()?.get_async_connection().await?;
        cluster.subscribe(channel).await.ok();
        Ok(Self::Cluster(cluster))
    }

    pub(super) async fn eval(
        &mut self,
        inner: &Inner,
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
            command.arg("channels").arg(&inner.channels);
            command.arg("lease").arg(inner.lease.as_secs_f64());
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

/// Delivers what a script publishes: the id of a lease, and perhaps the seconds of a pause.
fn waker(inner: Weak<Inner>) -> impl Fn(PushInfo) -> Result<(), ()> + Send + Sync + 'static {
    move |push| {
        let inner = inner.upgrade().ok_or(())?;
        let (PushKind::Message, [_, Value::BulkString(message)]) = (push.kind, &push.data[..])
        else {
            return Ok(());
        };
        let message = String::from_utf8_lossy(message);
        let (id, pause) = message.split_once(' ').unwrap_or((&message, ""));
        if let Some(claim) = inner.claims.lock().get(id) {
            match pause.parse() {
                Ok(pause) => claim.pause_for(seconds(pause)),
                Err(_) => claim.wake(),
            }
        }
        Ok(())
    }
}
