//! A durable TCP line source, written against the public connector kit alone.
//!
//! A client sends `KEY NUMBER` lines, and receives one reply line for each. `ok` means that the line is on disk. After
//! any other reply, or none, the client may send the line again: its key makes it count once.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use spoutline::kit::{AppendOutcome, JournalHandle, Journaled, PushSource};
use spoutline::{Context, Outcome};

pub struct LineSource {
    listener: TcpListener,
    is_closed: Arc<AtomicBool>,
    acceptor: Option<JoinHandle<()>>,
}

pub fn create_line_spout(listener: TcpListener) -> Journaled<LineSource> {
    let source = LineSource { listener, is_closed: Arc::default(), acceptor: None };
    Journaled::new(source, |record| Ok(str::from_utf8(record)?.parse()?))
}

impl PushSource for LineSource {
    type Item = u64;

    fn open(&mut self, _: &mut Context, journal: JournalHandle<u64>) -> Outcome {
        let (listener, is_closed) = (self.listener.try_clone()?, self.is_closed.clone());
        self.acceptor = Some(thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !is_closed.load(SeqCst)) {
                let journal = journal.clone();
                thread::spawn(move || serve_connection(&stream, &journal));
            }
        }));
        Ok(())
    }

    fn close(&mut self, _: &Context) -> Outcome {
        self.is_closed.store(true, SeqCst);
        // Unblocks `accept`.
        TcpStream::connect(self.listener.local_addr()?)?;
        self.acceptor.take().map(JoinHandle::join);
        Ok(())
    }
}

fn serve_connection(mut stream: &TcpStream, journal: &JournalHandle<u64>) -> Outcome {
    for line in BufReader::new(stream).lines() {
        let line = line?;
        let (key, record) = line.split_once(' ').ok_or("expected `KEY NUMBER`")?;
        let reply = match journal.append_with_key(key.as_bytes(), record.as_bytes()).map(|receipt| receipt.wait()) {
            Ok(AppendOutcome::Written | AppendOutcome::Repeated) => "ok\n".to_owned(),
            Ok(outcome) => format!("{outcome:?}\n"),
            Err(error) => format!("{error}\n"),
        };
        stream.write_all(reply.as_bytes())?;
    }
    Ok(())
}
