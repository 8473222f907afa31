//! Graceful shutdown.

use tokio::{spawn, task::JoinHandle};

use crate::prelude::*;

type Task = JoinHandle<Result<Response<Bytes>, Error>>;

struct Stack {
    shutdown: ShutdownLayer,
    queue: DeadLetterQueue,
    egress: EgressLayer,
    site: Mock,
}

impl Stack {
    fn new(site: Mock, config: &str) -> Self {
        let shutdown = ShutdownLayer::new();
        let queue = DeadLetterQueue::memory();
        let egress = EgressLayer::new(gateway())
            .shutdown(&shutdown)
            .dead_letter(DeadLetterLayer::new(&queue))
            .config(&Config::from_toml(&format!("[defaults]\n{config}")).unwrap());
        Self {
            shutdown,
            queue,
            egress,
            site,
        }
    }

    fn send(&self, request: Req) -> Task {
        spawn(fetch(&self.egress.layer(self.site.clone()), request))
    }

    /// Whether the site may have acted on each letter that is due.
    async fn due(&self) -> Vec<bool> {
        let mut replay = self.queue.replay().include_applied(true);
        let mut letters = Vec::new();
        while let Some(letter) = replay.next().await.unwrap() {
            assert_eq!(letter.kind(), Some(ErrorKind::Shutdown));
            letters.push(letter);
        }
        letters
            .iter()
            .map(|it| it.may_have_been_applied())
            .collect()
    }
}

async fn ended_by_shutdown(task: Task) -> Error {
    let error = task.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Shutdown, "{error}");
    error
}

#[tokio::test(start_paused = true)]
async fn requests_on_the_wire_finish_and_queued_or_new_ones_are_parked_at_once() {
    let stack = Stack::new(Mock::always(Reply::page().after(3.0)), "concurrency = 2");
    let send = |n| stack.send(post(&format!("{URL}{n}"), "a"));
    let mut sent: Vec<_> = (0..5).map(send).collect();
    sleep(secs(1.0)).await;

    let start = Instant::now();
    stack.shutdown.begin(secs(10.0));
    for task in sent.split_off(2).into_iter().chain([send(5)]) {
        assert!(ended_by_shutdown(task).await.is_parked());
    }
    assert_eq!(since(start), 0.0);
    for task in sent {
        assert_eq!(task.await.unwrap().unwrap().body(), PAGE);
    }
    assert_eq!(stack.site.count(), 2);
    assert_eq!(stack.due().await, [false; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_post_that_outlasts_the_shortest_grace_period_is_parked_as_applied() {
    let stack = Stack::new(Mock::always(Reply::page().after(20.0)), "");
    let task = stack.send(post(URL, "a"));
    sleep(secs(1.0)).await;
    let start = Instant::now();
    for grace in [Duration::MAX, secs(2.0), secs(9.0)] {
        stack.shutdown.begin(grace);
        sleep(secs(0.5)).await;
    }
    ended_by_shutdown(task).await;
    assert_within(since(start), 2.5, 2.51);
    assert_eq!(stack.due().await, [true]);
    assert_eq!(stack.site.open_requests(), 0);
}

#[tokio::test(start_paused = true)]
async fn no_retry_is_waited_for_whether_its_attempt_failed_before_or_after() {
    for (answers_after, ends_after) in [(0.0, 1.0), (2.0, 2.0)] {
        let stack = Stack::new(Mock::script([Reply::rate("5").after(answers_after)]), "");
        let start = Instant::now();
        let task = stack.send(post(URL, "a"));
        sleep(secs(1.0)).await;
        stack.shutdown.begin(secs(60.0));
        ended_by_shutdown(task).await;
        assert_within(since(start), ends_after, ends_after + 0.01);
        assert_eq!(stack.site.count(), 1);
        assert_eq!(stack.due().await, [false]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_whose_redirect_is_queued_counts_as_applied() {
    let site = Mock::script([Reply::status(303).header("location", "/done")]);
    let stack = Stack::new(site, "rate = 0.1");
    let task = stack.send(post(URL, "a"));
    sleep(secs(1.0)).await;
    stack.shutdown.begin(secs(60.0));
    assert!(ended_by_shutdown(task).await.verdict().may_have_been_sent());
    assert_eq!(stack.due().await, [true]);
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_has_the_grace_period_and_a_buffered_one_outlives_it() {
    for (grace, pages) in [(5.0, 0), (100.0, 1)] {
        let stack = Stack::new(Mock::always(Reply::dripping(1.0)), "head_only = true");
        let task = stack.send(get(URL));
        sleep(secs(1.0)).await;
        stack.shutdown.begin(secs(grace));
        let kind = task.await.unwrap().err().map(|error| error.kind());
        assert_eq!(kind, (pages == 0).then_some(ErrorKind::Shutdown));
        assert_eq!(stack.egress.snapshot().hosts()[0].total().pages(), pages);
    }

    let stack = Stack::new(Mock::script([]), "");
    let response = stack.egress.layer(stack.site).oneshot(get(URL)).await;
    stack.shutdown.begin(Duration::ZERO);
    assert_eq!(response.unwrap().collect().await.unwrap().to_bytes(), PAGE);
}

#[tokio::test(start_paused = true)]
async fn it_works_above_the_limiter_alone() {
    let shutdown = ShutdownLayer::new();
    let site = Mock::always(Reply::page().after(2.0));
    let limit = HostLimitLayer::new().defaults(Limit::new().concurrency(1));
    let client = shutdown.layer(limit.layer(site.clone()));
    let [sent, queued] = [(); 2].map(|()| spawn(fetch(&client, get(URL))));
    assert!(timeout(secs(1.0), shutdown.begun()).await.is_err());
    shutdown.begin(secs(10.0));
    shutdown.begun().await;
    ended_by_shutdown(queued).await;
    sent.await.unwrap().unwrap();
    assert_eq!(site.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_layer_keeps_no_pooled_session_from_a_retry() {
    let stack = Stack::new(Mock::script([Reply::page(), Reply::rate("1")]), "");
    for _ in 0..2 {
        let task = stack.send(leased(URL, Lease::pooled("p")));
        task.await.unwrap().unwrap();
    }
    assert_eq!(exits(&stack.site.hits()), [0, 0, 0]);
}

#[tokio::test]
async fn a_request_that_is_still_opening_its_tunnel_ends_unsent() {
    use tokio::io::AsyncReadExt;

    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", silent.local_addr().unwrap());
    let shutdown = ShutdownLayer::new();
    let client = EgressLayer::new(Gateway::new(&address, ACCOUNT, PASSWORD).unwrap())
        .shutdown(&shutdown)
        .layer(GatewayClient::rustls_with(tls::client()));
    let task = spawn(fetch(&client, post(URL, "a")));
    let (mut connection, _) = silent.accept().await.unwrap();
    assert_eq!(connection.read_u8().await.unwrap(), b'C');

    shutdown.begin(Duration::MAX);
    let error = ended_by_shutdown(task).await;
    assert!(!error.verdict().may_have_been_sent());
}

#[tokio::test(start_paused = true)]
async fn a_flow_that_waits_to_restart_ends_at_once() {
    let stack = Stack::new(Mock::always(Reply::status(403)), "backoff = \"30s\"");
    let client = stack.egress.layer(stack.site.clone());
    let step = move |lease| fetch(&client, leased(URL, lease));
    let task = spawn(flow(Lease::rotating(), step));
    sleep(secs(0.01)).await;

    let start = Instant::now();
    stack.shutdown.begin(secs(10.0));
    ended_by_shutdown(task).await;
    assert_eq!((since(start), stack.site.count()), (0.0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_waits_for_readiness_is_refused_at_once() {
    let shutdown = ShutdownLayer::new();
    let client = ServiceBuilder::new()
        .layer(shutdown.clone())
        .concurrency_limit(1)
        .service(Mock::always(Reply::page().after(5.0)));
    let [sent, waiting] = [(); 2].map(|()| spawn(fetch(&client, get(URL))));
    sleep(secs(1.0)).await;

    let start = Instant::now();
    shutdown.begin(secs(10.0));
    ended_by_shutdown(waiting).await;
    assert_eq!(since(start), 0.0);
    sent.await.unwrap().unwrap();
}
