//! Two threads on one stack, beside one thread.

mod common;

use std::{sync::Barrier, thread, time::Instant};

use common::{OK, drive, five_layers, interleave, runtime, urls};

const REQUESTS: usize = 60_000;

fn main() {
    for hosts in [1, 1000] {
        let client = five_layers(OK);
        let run = |threads: usize| {
            let ready = Barrier::new(threads);
            let work = |number: usize| {
                let (runtime, mut client, mut urls) = (runtime(), client.clone(), urls(hosts));
                urls.rotate_left(number * hosts / threads);
                ready.wait();
                let start = Instant::now();
                runtime.block_on(drive(&mut client, &urls, REQUESTS / threads));
                start.elapsed().as_secs_f64()
            };
            thread::scope(|scope| {
                let threads: Vec<_> = (0..threads)
                    .map(|number| scope.spawn(move || work(number)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap())
                    .fold(0.0, f64::max)
            })
        };
        let rounds = interleave(31, [&mut || run(1), &mut || run(2)]);
        println!(
            "{hosts:4} hosts: two threads do {:.2} times the requests of one",
            rounds.ratio(0, 1)
        );
    }
}
