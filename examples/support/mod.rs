//! Shared by the examples: flag parsing, signal handling and one-line error messages.

#![allow(dead_code, reason = "no example uses all of this")]

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use spoutline::{Job, Outcome};

/// Parses the flags and runs the example. A broken output pipe counts as success.
pub fn main<Flags: clap::Parser>(run: impl FnOnce(Flags) -> Outcome) -> ExitCode {
    let outcome = match Flags::try_parse() {
        Ok(flags) => run(flags),
        Err(help) if !help.use_stderr() => help.print().map_err(Into::into),
        Err(error) => {
            let text = error.to_string();
            let lines: Vec<_> = text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
            Err(format!("{}; try --help", lines.join(" ").trim_start_matches("error: ")).into())
        }
    };
    match outcome {
        Err(error) if !is_closed_pipe(&*error) => {
            print_status(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn is_closed_pipe(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        || error.source().is_some_and(is_closed_pipe)
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic when that is closed.
pub fn print_status(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Calls `stop` on SIGINT or SIGTERM. The library itself installs no signal handler.
pub fn on_signal(stop: impl FnMut() + Send + 'static) -> Outcome {
    Ok(ctrlc::set_handler(stop)?)
}

/// Drains `job` on SIGINT or SIGTERM, with a timeout of 10 s.
pub fn drain_on_signal(job: &Job) -> Outcome {
    let job = job.handle();
    on_signal(move || job.drain(Duration::from_secs(10)))
}

/// Prints the URLs of a route and of a feed to standard output, which signals that the example is ready.
#[cfg(feature = "http")]
pub fn print_urls(
    listener: &spoutline::HttpListener,
    route: &str,
    http_sink: &spoutline::HttpSink,
    feed: &str,
) -> Outcome {
    let (post, websocket, sse) = (listener.url(route), http_sink.websocket_url(feed), http_sink.url(feed));
    Ok(io::stdout().write_all(format!("listener {post}\nwebsocket {websocket}\nsse {sse}\n").as_bytes())?)
}
