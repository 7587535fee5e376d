//! The same relay in axum, with a broadcast channel for each protocol that carries a POST's items as one message.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, Utf8Bytes, WebSocket};
use axum::extract::{State, WebSocketUpgrade};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::{Listener, ListenerExt};
use futures_util::SinkExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast::{Receiver, Sender};
use tokio_rustls::TlsAcceptor;

use crate::servers::Ports;

#[derive(Clone)]
struct Channels {
    lines: Sender<Arc<[Utf8Bytes]>>,
    /// Encoded once for all clients.
    events: Sender<Bytes>,
}

pub fn serve(ports: &Ports) {
    let routes = Router::new().route("/", post(publish)).route("/items", get(subscribe));
    let app = routes.with_state(Channels { lines: Sender::new(65_536), events: Sender::new(65_536) });
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
        let bind = async |port| {
            let socket = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
            socket.tap_io(|socket| socket.set_nodelay(true).unwrap())
        };
        tokio::spawn(axum::serve(bind(ports.posts).await, app.clone()).into_future());
        let items = bind(ports.items).await;
        let Some(folder) = &ports.tls else { return axum::serve(items, app).await.unwrap() };
        let acceptor = Arc::new(sockets::server_config(folder)).into();
        axum::serve(Secure(items, acceptor), app).await.unwrap();
    });
}

async fn publish(State(Channels { lines, events }): State<Channels>, body: String) {
    let _ = lines.send(body.lines().map(Utf8Bytes::from).collect());
    let _ = events.send(body.lines().flat_map(|line| ["data: ", line, "\n\n"]).collect::<String>().into());
}

async fn subscribe(
    State(Channels { lines, events }): State<Channels>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Response {
    if let Ok(upgrade) = upgrade {
        let (upgrade, posts) = (upgrade.read_buffer_size(4096).write_buffer_size(32 << 10), lines.subscribe());
        return upgrade.on_upgrade(async |socket| drop(push(socket, posts).await));
    }
    let events = futures_util::stream::unfold(events.subscribe(), async |mut events| {
        Some((Ok::<_, Infallible>(events.recv().await.ok()?), events))
    });
    ([("Content-Type", "text/event-stream")], Body::from_stream(events)).into_response()
}

/// Flushes only when the channel runs dry.
async fn push(mut socket: WebSocket, mut posts: Receiver<Arc<[Utf8Bytes]>>) -> Result<(), axum::Error> {
    while let Ok(first) = posts.recv().await {
        let mut next = Some(first);
        while let Some(lines) = next {
            for line in lines.iter() {
                socket.feed(Message::Text(line.clone())).await?;
            }
            next = posts.try_recv().ok();
        }
        socket.flush().await?;
    }
    Ok(())
}

struct Secure<L>(L, TlsAcceptor);

impl<L: Listener<Io = TcpStream, Addr = SocketAddr>> Listener for Secure<L> {
    type Io = tokio_rustls::server::TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, peer) = self.0.accept().await;
            if let Ok(stream) = self.1.accept(socket).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
