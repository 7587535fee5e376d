//! HTTP monitoring of a job: Prometheus metrics, health checks and a live page. `docs/monitoring.md` is the manual.

mod page;
mod prometheus;
mod rates;

use std::sync::Arc;

use parking_lot::Mutex;

pub use prometheus::prometheus;
use rates::ReportWindow;

use crate::connector::push::Page;
use crate::http::{Address, BackgroundQueue, Response, build_probe_reply};
use crate::spout::InputHandle;
use crate::{Config, Error, HttpSink, Idle, Job, JobHandle, Report, Topology, spout};

/// Serves a job's state, read-only, until it is dropped. It outlives the job, so that a failure stays visible.
///
/// | Path | Gives |
/// |---|---|
/// | `/` | The live page |
/// | `/metrics` | Prometheus text |
/// | `/livez` | 200 unless the job has failed, else 503. It needs no credentials |
/// | `/healthz` | 200, or 503 with the [problems](Report::problems) |
/// | `/readyz` | 200 while the job [is ready](Report::is_ready), else 503 |
///
/// ```
/// use spoutline::monitor::Monitor;
/// use spoutline::{Config, Topology, sink, spout};
///
/// let topology = Topology::new("numbers");
/// topology.spout("numbers", spout::iter(0..1_000)).sink("end", sink::discard());
/// let job = topology.start(Config::default())?;
/// let monitor = Monitor::serve("127.0.0.1:0", job.handle())?;
/// println!("watch it at {}", monitor.url("/"));
/// job.join()?;
/// # Ok::<(), spoutline::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a monitor closes its port"]
pub struct Monitor {
    port: HttpSink,
    // An `HttpSink` serves its port only while a job uses it, so the monitor runs an idle job of its own. Holding this
    // handle keeps that job's input open.
    _input: InputHandle<String>,
    _job: Job,
}

impl Monitor {
    /// Serves `job` on `address`, from threads that are not pinned. A bare port number means loopback.
    pub fn serve(address: impl Into<Address>, job: JobHandle) -> Result<Self, Error> {
        Self::serve_on(HttpSink::bind(address)?, job)
    }

    /// Like [`serve`](Self::serve), on a port that the caller has bound and configured, for example with TLS,
    /// authorization or [host names](HttpSink::allow_hosts).
    pub fn serve_on(port: HttpSink, job: JobHandle) -> Result<Self, Error> {
        Self::mount(&port, "/", job);
        let ((input, spout), topology) = (spout::input(1), Topology::new("monitor"));
        topology.spout("nothing", spout).sink("port", port.display("/.monitor"));
        let job = topology.start(Config::default().pinning(false).idle(Idle::Park))?;
        Ok(Self { port, _input: input, _job: job })
    }

    /// Adds the monitor's paths under `prefix`, such as `/monitor`, to a port that a job already uses. They are behind
    /// the authorization rule of `port`, and are served for as long as that port is.
    ///
    /// For a listener's port, pass a sink from [`HttpSink::attach`]. It needs no feed, and can have a rule of its own.
    pub fn mount(port: &HttpSink, prefix: &str, job: JobHandle) {
        let (prefix, queue) = (prefix.trim_end_matches('/'), Arc::new(BackgroundQueue::default()));
        let serve = |path, build_page: Arc<dyn Fn(Report) -> Page + Send + Sync>| {
            let (job, queue) = (job.clone(), Arc::clone(&queue));
            // A report calls user code and merges histograms, which would delay the port's other clients.
            port.add_page(&format!("{prefix}{path}"), false, move |_, responder| {
                let (job, build_page) = (job.clone(), Arc::clone(&build_page));
                queue.submit(move || responder.send(Response::from(build_page(job.report())).into()));
            });
        };
        let window = Mutex::new(ReportWindow::new(job.report()));
        serve("/", Arc::new(move |report| Page::html(page::render(&window.lock().advance(report)))));
        serve("/metrics", Arc::new(|report| Page::new(200, prometheus::CONTENT_TYPE, prometheus([&report]))));
        serve("/healthz", Arc::new(|report| build_health_page(report.is_healthy(), &report)));
        serve("/readyz", Arc::new(|report| build_health_page(report.is_ready(), &report)));
        port.add_page(&format!("{prefix}/livez"), true, move |_, responder| {
            let has_failed = job.control().shutdown.read(|shutdown| shutdown.failure.is_some());
            responder.send(build_probe_reply(!has_failed, None));
        });
    }

    /// Returns the URL of `path`, such as `/metrics`, or `/` for the live page.
    pub fn url(&self, path: &str) -> String {
        self.port.url(path)
    }
}

fn build_health_page(is_ok: bool, report: &Report) -> Page {
    let lines = [report.state.name()].into_iter().chain(report.problems());
    let body: String = lines.flat_map(|line| [line, "\n"]).collect();
    Page::new(if is_ok { 200 } else { 503 }, "text/plain; charset=utf-8", body)
}
