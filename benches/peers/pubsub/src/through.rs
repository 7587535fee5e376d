//! Messages all the way through the service, with publisher and receiver running at once.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use harness::Histogram;

use crate::Bench;

fn with_subscription<T>(bench: &Bench, run: impl FnOnce(&str) -> T) -> T {
    let (client, id) = (&bench.client, "through");
    client.create_topic(id).unwrap();
    client.create_subscription(id, id).unwrap();
    let result = run(id);
    client.delete_subscription(id).unwrap();
    client.delete_topic(id).unwrap();
    result
}

/// Publishes at `rate`. Gives the rate reached, and the nanoseconds from when each message was due to its handler.
pub fn pulled(bench: &Bench, count: usize, rate: f64) -> (f64, Histogram<u64>) {
    with_subscription(bench, |id| {
        let (times, start) = (Arc::new(Mutex::new(harness::histogram())), Instant::now() + Duration::from_millis(20));
        let shared = times.clone();
        let subscriber = bench.client.subscriber(id).stop_after(count as u64).start(move |message| {
            let due = u64::from_le_bytes(message.data[..8].try_into()?);
            *shared.lock().unwrap() += start.elapsed().as_nanos() as u64 - due;
            Ok(())
        });
        let (publisher, mut data) = (bench.client.publisher(id).start().unwrap(), bench.data.clone());
        for due in (0..count).map(|nth| (nth as f64 * 1e9 / rate) as u64) {
            // Spinning would keep the client's other threads off its one core.
            std::thread::sleep((start + Duration::from_nanos(due)).saturating_duration_since(Instant::now()));
            data[..8].copy_from_slice(&due.to_le_bytes());
            publisher.publish(&*data);
        }
        publisher.close().unwrap();
        subscriber.unwrap().join().unwrap();
        let times = times.lock().unwrap().clone();
        assert_eq!(times.len(), count as u64);
        (count as f64 / start.elapsed().as_secs_f64(), times)
    })
}
