//! Messages from WebSocket clients.

use std::io::Write;

use spoutline::sink::http::{HttpSink, Received};
use spoutline::{Job, Topology, sink};
use tungstenite::Message;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::clients::{TIMEOUT, WebSocketClient, connect};
use crate::fixture::{Fixture, bind, create_config, format_numbers, wait_until};

pub fn start_echo_job(max_message: usize) -> (HttpSink, Job) {
    let (feed, topology) = (bind(), Topology::new("echo"));
    let replies = feed.messages("/", |received: &Received| Ok(received.message.clone())).to(|received| received.client);
    topology.spout("incoming", feed.incoming("/").max_message(max_message)).sink("replies", replies);
    (feed, topology.start(create_config()).unwrap())
}

fn connect_websocket(feed: &HttpSink) -> WebSocketClient {
    WebSocketClient::open(connect(feed.local_addr()), "/?name=ada").unwrap()
}

#[test]
fn reply_goes_only_to_its_sender() {
    let (feed, job) = start_echo_job(1 << 20);
    let (mut one, mut two) = (connect_websocket(&feed), connect_websocket(&feed));
    let large = Message::binary(vec![7; 1 << 20]);
    one.0.send(large.clone()).unwrap();
    assert_eq!(one.read_message(), large);

    two.0.send(Message::Frame(Frame::message(&b"caf\xc3"[..], OpCode::Data(Data::Text), false))).unwrap();
    two.0.send(Message::Ping("between".into())).unwrap();
    two.0.send(Message::Frame(Frame::message(&b"\xa9"[..], OpCode::Data(Data::Continue), true))).unwrap();
    assert_eq!([two.read_message(), two.read_message()], [Message::Pong("between".into()), Message::text("café")]);
    job.drain(TIMEOUT).unwrap();
    assert_eq!(one.read_until_close(), (vec![], 1001, "end: the stream has ended".into()));
}

#[test]
fn bad_frames_close_the_connection_with_the_right_code() {
    let (feed, _job) = start_echo_job(100);
    let cases: [(&[u8], u16); 5] = [
        (b"\x81\x01x", 1002),
        (b"\x83\x80\0\0\0\0", 1002),
        (b"\x81\x81\0\0\0\0\xff", 1007),
        (b"\x82\xff\x7f\xff\xff\xff\xff\xff\xff\xff\0\0\0\0", 1009),
        (b"\x02\x81\0\0\0\0x\x80\xe4\0\0\0\0", 1009),
    ];
    for (bytes, code) in cases {
        let mut client = connect_websocket(&feed);
        client.0.get_mut().write_all(bytes).unwrap();
        assert_eq!(client.read_until_close().1, code, "{bytes:?}");
    }
}

#[test]
fn backpressure_slows_the_sender_without_loss() {
    let (feed, topology) = (bind(), Topology::new("inbox"));
    let (output, sink) = sink::output(16);
    topology.spout("incoming", feed.incoming("/")).sink("output", sink);
    let job = topology.start(create_config()).unwrap();
    job.pause();
    let mut client = connect_websocket(&feed);
    let sender = std::thread::spawn(move || {
        format_numbers(0..50_000).into_iter().for_each(|n| client.0.write(Message::text(n)).unwrap());
        client.0.flush().unwrap();
        client
    });
    wait_until("the queue is full", || feed.stats().paths["/"].received >= 4096);
    assert!(feed.stats().paths["/"].received < 50_000);
    job.resume();
    for n in format_numbers(0..50_000) {
        let received = output.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((received.message.as_text(), received.request.view().raw_query()), (Some(n.as_str()), "name=ada"));
    }
    drop(sender.join().unwrap());
    job.drain(TIMEOUT).unwrap();
}

#[test]
fn with_no_spout_messages_are_counted_and_a_close_is_answered() {
    let fixture = Fixture::new(|items| items);
    let mut client = fixture.open_websocket("/items");
    client.send("hello");
    client.0.close(None).unwrap();
    assert_eq!(client.read_message(), Message::Close(None));
    wait_until("the message is counted as ignored", || fixture.stats().ignored == 1 && fixture.stats().clients() == 0);
}

#[test]
fn unread_pongs_pause_reading_and_are_all_delivered_later() {
    const PINGS: usize = 200_000;
    let fixture = Fixture::new(|items| items);
    let socket = fixture.connect();
    let (mut writer, mut client) = (socket.try_clone().unwrap(), WebSocketClient::open(socket, "/items").unwrap());
    let pings = [&b"\x89\xfd\0\0\0\0"[..], &[0; 125]].concat().repeat(PINGS);
    let pinger = std::thread::spawn(move || writer.write_all(&pings).unwrap());
    wait_until("pongs have accumulated", || fixture.stats().bytes_sent > 1 << 20);
    assert_eq!(fixture.request("GET /nowhere", "").status, 404);
    assert!((0..PINGS).all(|_| client.read_message().is_pong()));
    pinger.join().unwrap();
}
