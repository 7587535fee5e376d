//! Publishes to Google Cloud Pub/Sub and subscribes to it, or to the emulator in `PUBSUB_EMULATOR_HOST`.

mod support;

use std::io::{self, BufRead, Read, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{iter, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Parser, Subcommand};
use crossbeam_channel::bounded;
use parking_lot::RwLock;
use serde_json::json;
use spoutline::Outcome;
use spoutline::pubsub::emulator::{self, Emulator};
use spoutline::pubsub::{Client, Verdict};

/// The maximum number of bytes read for one line. It exceeds Pub/Sub's message size limit.
const MAX_LINE_BYTES: usize = 10 << 20;

/// Google Cloud Pub/Sub from the command line. With no command, a round trip on the embedded emulator.
#[derive(Parser)]
struct Flags {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Create a topic on the emulator in PUBSUB_EMULATOR_HOST
    CreateTopic { project: String, topic: String },
    /// Create a subscription on the emulator in PUBSUB_EMULATOR_HOST
    CreateSubscription { project: String, topic: String, sub: String },
    /// Publish each line of standard input, skipping empty ones
    Publish {
        project: String,
        topic: String,
        /// Fail a message after this many seconds of retries
        #[arg(long, value_name = "SECONDS", default_value_t = 60)]
        timeout: u64,
    },
    /// Print each message as a line of JSON, then ack it. Data that is not UTF-8 is also given as data_base64
    Subscribe {
        project: String,
        sub: String,
        /// Exit after this many messages
        #[arg(long, value_name = "N")]
        max: Option<u64>,
    },
    /// Run the embedded emulator, and print its address
    Emulator {
        /// The port on 127.0.0.1; 0 picks a free one
        #[arg(long, default_value_t = 8085)]
        port: u16,
    },
}

fn main() -> ExitCode {
    support::main(|flags: Flags| match flags.command {
        None => round_trip(),
        Some(Command::CreateTopic { project, topic }) => print(emulator::create_topic(&project, &topic)?.name),
        Some(Command::CreateSubscription { project, topic, sub }) => {
            print(emulator::create_subscription(&project, &topic, &sub)?.name)
        }
        Some(Command::Publish { project, topic, timeout }) => publish(&Client::new(&project)?, &topic, timeout),
        Some(Command::Subscribe { project, sub, max }) => subscribe(&Client::new(&project)?, &sub, max),
        Some(Command::Emulator { port }) => serve(port),
    })
}

fn round_trip() -> Outcome {
    let emulator = Emulator::start()?;
    let client = emulator.client("demo")?;
    client.create_topic("greetings")?;
    client.create_subscription("greetings", "printer")?;
    client.publish("greetings", ["hello", "from", "spoutline"])?;
    subscribe(&client, "printer", Some(3))
}

fn publish(client: &Client, topic: &str, timeout: u64) -> Outcome {
    let publisher = client.publisher(topic).timeout(Duration::from_secs(timeout)).start()?;
    let publisher = Arc::new(RwLock::new(Some(publisher)));
    // A read cannot be interrupted, so it runs on its own thread. This thread waits for it to end, or for a signal.
    let (done_sender, done_receiver) = bounded(1);
    let (signal, shared_publisher) = (done_sender.clone(), publisher.clone());
    support::on_signal(move || drop(signal.try_send(Ok(()))))?;
    thread::spawn(move || {
        let next_line = || io::stdin().lock().take(MAX_LINE_BYTES as u64).split(b'\n').next();
        done_sender.send(iter::from_fn(next_line).enumerate().try_for_each(|(index, line)| -> Outcome {
            let line = line?;
            if line.len() == MAX_LINE_BYTES {
                return Err(format!("line {}: a message holds about 7.8 MB at most", index + 1).into());
            }
            let line = line.strip_prefix("\u{feff}".as_bytes()).filter(|_| index == 0).unwrap_or(&line);
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            let shared_publisher = shared_publisher.read();
            let Some(publisher) = shared_publisher.as_ref().filter(|_| !line.is_empty()) else { return Ok(()) };
            if let Some(Err(error)) = publisher.publish(line).wait_for(Duration::ZERO) {
                return Err(format!("line {}: {error}", index + 1).into());
            }
            Ok(())
        }))
    });
    let read = loop {
        match done_receiver.recv_timeout(Duration::from_millis(200)) {
            Ok(read) => break read,
            Err(_) if publisher.read().as_ref().is_some_and(|publisher| publisher.stats().failed > 0) => {
                break Ok(());
            }
            Err(_) => {}
        }
    };
    let publisher = publisher.write().take().ok_or("the publisher is closed")?;
    let flushed = publisher.flush();
    let published = publisher.stats().published;
    read.and(flushed.map_err(Into::into)).map_err(|error| format!("{error} ({published} published)"))?;
    support::print_status(format_args!("published {published}"));
    Ok(())
}

fn subscribe(client: &Client, subscription: &str, max: Option<u64>) -> Outcome {
    let (failed, failure) = bounded(1);
    let subscriber = client
        .subscriber(subscription)
        .handler_threads(1)
        .stop_after(max.unwrap_or(u64::MAX))
        .on_error(move |_, error| {
            drop(failed.try_send(error));
            Verdict::Stop
        })
        .start(|message| {
            let data = json!(String::from_utf8_lossy(&message.data));
            // The ack deletes the message, so data that is not UTF-8 must also be printed losslessly.
            let base64_field = match message.text() {
                Ok(_) => String::new(),
                Err(_) => format!(r#","data_base64":"{}""#, BASE64_STANDARD.encode(&message.data)),
            };
            print(format!(r#"{{"data":{data},"attributes":{}{base64_field}}}"#, json!(message.attributes)))
        })?;
    let handle = subscriber.stop_handle();
    support::on_signal(move || handle.stop())?;
    subscriber.join()?;
    failure.try_recv().map_or(Ok(()), Err)
}

fn serve(port: u16) -> Outcome {
    let (signal, signalled) = bounded(1);
    support::on_signal(move || _ = signal.try_send(()))?;
    let emulator = Emulator::start_on(port)?;
    print(emulator.host())?;
    Ok(signalled.recv()?)
}

fn print(line: String) -> Outcome {
    Ok(io::stdout().write_all((line + "\n").as_bytes())?)
}
