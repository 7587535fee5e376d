//! A total for each tenant: `POST /events` adds to it and responds with it, and `GET /usage/TENANT` reads it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use actix_web::{App, HttpResponse, HttpServer, rt, web};
use harness::run_wrk;
use parking_lot::Mutex;
use spoutline::net::{Request, Response};
use spoutline::window::Query;
use spoutline::{Config, HttpListener, Topology, sink};

use crate::events::{Event, TENANT_COUNT, format_post_script, format_query_script};

#[derive(Clone, Copy)]
pub enum Server {
    Spoutline { is_inline: bool },
    Actix,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Replies,
    Queries,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Usage {
    units: u64,
}

/// Returns the figures of one second of load. Checks a sample of the totals against the number of requests.
pub fn measure(server: Server, workload: Workload, connection_count: u64) -> [f64; 3] {
    let run_load = |address: SocketAddr| {
        let url = format!("http://{address}/");
        // Queries read the totals that this first run has created.
        let posts =
            run_wrk(&url, if workload == Workload::Replies { connection_count } else { 64 }, 1, &format_post_script(1));
        let round_count = posts.request_count / TENANT_COUNT;
        let expected = round_count.saturating_sub(1)..=round_count + 2;
        let totals: Vec<_> = (0..TENANT_COUNT).step_by(101).map(|index| query_total(address, index)).collect();
        assert!(totals.iter().all(|total| expected.contains(total)) && totals.iter().any(|&total| total > 0));
        match workload {
            Workload::Replies => posts.figures,
            Workload::Queries => run_wrk(&url, connection_count, 1, &format_query_script()).figures,
        }
    };
    match server {
        Server::Spoutline { is_inline } => serve_spoutline(is_inline, run_load),
        Server::Actix => serve_actix(run_load),
    }
}

fn query_total(address: SocketAddr, tenant_index: u64) -> u64 {
    let (mut stream, mut text) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("GET /usage/tenant-{tenant_index:012} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut text).unwrap();
    serde_json::from_str::<Usage>(text.split_once("\r\n\r\n").unwrap().1).unwrap().units
}

fn serve_spoutline<T>(is_inline: bool, run_load: impl FnOnce(SocketAddr) -> T) -> T {
    let (listener, usage) = (HttpListener::bind(0).unwrap().inline(is_inline), Query::<String, u64>::new());
    let get_tenant = |request: &Request<'_>| Ok(request.param("tenant").unwrap().into_owned());
    listener.query("/usage/{tenant}", &usage, get_tenant, |units| Response::json(&Usage { units }));
    let topology = Topology::new("counters");
    topology
        .spout("events", listener.json::<Event>("/events").with_reply())
        .key_by_ref(|call| &call.tenant)
        .queryable(&usage)
        .map_with_state(Duration::MAX, |total: &mut u64, call| {
            *total += call.units;
            call.reply(Response::json(&Usage { units: *total }));
        })
        .sink("end", sink::discard());
    let job = topology.start(Config::default()).unwrap();
    let result = run_load(listener.local_addr());
    job.drain(Duration::from_secs(60)).unwrap();
    result
}

fn serve_actix<T>(run_load: impl FnOnce(SocketAddr) -> T) -> T {
    type Totals = web::Data<Mutex<HashMap<String, u64>>>;
    let add_units = async |totals: Totals, body: web::Bytes| {
        let Ok(event) = serde_json::from_slice::<Event>(&body) else { return HttpResponse::BadRequest().finish() };
        let units = *totals.lock().entry(event.tenant).and_modify(|total| *total += event.units).or_insert(event.units);
        HttpResponse::Ok().json(Usage { units })
    };
    let get_usage = async |totals: Totals, tenant: web::Path<String>| {
        let units = totals.lock().get(&*tenant).copied().unwrap_or(0);
        HttpResponse::Ok().json(Usage { units })
    };
    let (socket, totals) = (TcpListener::bind("127.0.0.1:0").unwrap(), Totals::default());
    let (address, (handle_sender, handle_receiver)) = (socket.local_addr().unwrap(), mpsc::channel());
    let create_app = move || {
        let app = App::new().app_data(totals.clone()).route("/events", web::post().to(add_units));
        app.route("/usage/{tenant}", web::get().to(get_usage))
    };
    let server_thread = thread::spawn(move || {
        rt::System::new().block_on(async {
            let server = HttpServer::new(create_app).workers(1).disable_signals().listen(socket).unwrap().run();
            handle_sender.send(server.handle()).unwrap();
            server.await.unwrap();
        });
    });
    let handle = handle_receiver.recv().unwrap();
    let result = run_load(address);
    rt::System::new().block_on(handle.stop(false));
    server_thread.join().unwrap();
    result
}
