//! A helper process that answers lines with lines. It ends when its input closes.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

pub struct Peer(RefCell<(Child, BufReader<ChildStdout>)>);

impl Peer {
    pub fn start(command: &[&str]) -> Self {
        let mut child =
            Command::new(command[0]).args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(RefCell::new((child, output)))
    }

    pub fn line(&self) -> String {
        let mut line = String::new();
        assert!(self.0.borrow_mut().1.read_line(&mut line).unwrap() > 0, "a peer has died");
        line.trim().to_owned()
    }

    /// Has one of Google's clients do some work, which it times itself.
    pub fn ask(&self, action: &str, resource: &str, count: usize, size: usize) -> crate::Figures {
        writeln!(self.0.borrow_mut().0.stdin.as_mut().unwrap(), "{action} {resource} {count} {size}").unwrap();
        let answer: Vec<f64> = self.line().split(' ').map(|number| number.parse().unwrap()).collect();
        crate::figures(answer[0], answer[1], answer[2])
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.get_mut().0.wait().unwrap();
    }
}
