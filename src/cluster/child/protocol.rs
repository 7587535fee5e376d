//! Storm's multilang protocol: JSON messages, each terminated by the line `end`.
//!
//! The launcher's serializer adds one extension: a message with a `bytes` count is followed by that many raw bytes.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::Outcome;

/// The maximum size of a message's JSON, and of the raw bytes that follow it.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The field names of each stream, keyed by stream id.
pub(super) type Fields = HashMap<String, Vec<String>>;

/// Storm's first message.
#[derive(Debug, Deserialize)]
pub(super) struct Handshake {
    #[serde(rename = "pidDir")]
    pub(super) pid_dir: PathBuf,
    pub(super) conf: Map<String, Value>,
    pub(super) context: TaskContext,
}

impl Handshake {
    /// Storm's message timeout.
    pub(super) fn get_timeout(&self) -> Option<Duration> {
        self.conf.get("topology.message.timeout.secs")?.as_u64().map(Duration::from_secs)
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct TaskContext {
    #[serde(rename = "taskid")]
    task: u32,
    #[serde(rename = "componentid")]
    pub(super) component: String,
    #[serde(rename = "task->component")]
    components: HashMap<u32, String>,
    #[serde(rename = "source->stream->fields", default)]
    pub(super) inputs: HashMap<String, Fields>,
    #[serde(rename = "stream->outputfields", default)]
    pub(super) outputs: Fields,
}

impl TaskContext {
    /// Returns this task's index among the tasks of its component, and their count.
    pub(super) fn get_task_position(&self) -> (usize, usize) {
        let peers = || self.components.iter().filter(|(_, name)| **name == self.component);
        (peers().filter(|(task, _)| **task < self.task).count(), peers().count())
    }
}

/// A command for a spout, or a tuple for a bolt.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Message {
    pub(super) command: String,
    pub(super) id: String,
    #[serde(rename = "comp")]
    pub(super) component: Option<String>,
    pub(super) stream: String,
    pub(super) tuple: Vec<Box<RawValue>>,
    #[serde(rename = "bytes")]
    byte_count: usize,
    #[serde(skip)]
    pub(super) bytes: Vec<u8>,
}

/// A message from the child to Storm.
#[derive(Serialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub(super) enum Command {
    Emit(Emit),
    Ack { id: String },
    Fail { id: String },
    Log { msg: String, level: u8 },
    Error { msg: String },
    Metrics { name: String, params: BTreeMap<String, f64> },
    Sync,
}

#[derive(Default, Serialize)]
pub(super) struct Emit {
    pub(super) stream: String,
    pub(super) tuple: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) id: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) anchors: Vec<String>,
    /// Always false. Otherwise Storm replies to each emit with the ids of the receiving tasks.
    pub(super) need_task_ids: bool,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "serialize_length")]
    pub(super) bytes: Vec<u8>,
}

fn serialize_length<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    bytes.len().serialize(serializer)
}

/// Reads one JSON message, or `None` if the input ends first.
pub(super) fn read_json<T: DeserializeOwned>(input: &mut impl BufRead) -> Outcome<Option<T>> {
    let mut text = Vec::new();
    while !text.ends_with(b"\nend\n") {
        let remaining = MAX_MESSAGE_BYTES - text.len();
        if remaining == 0 {
            return Err(size_limit_error());
        } else if input.take(remaining as u64).read_until(b'\n', &mut text)? == 0 {
            return Ok(None);
        }
    }
    let json = &text[..text.len() - "end\n".len()];
    Ok(Some(serde_json::from_slice(json).or_else(|_| serde_json::from_slice(&replace_nan(json)))?))
}

/// Replaces each `NaN` outside a string with `null`. Storm writes infinities as `null`, but `NaN` as invalid JSON.
#[cold]
fn replace_nan(mut rest: &[u8]) -> Vec<u8> {
    let (mut json, mut in_string) = (Vec::with_capacity(rest.len()), false);
    loop {
        rest = match rest {
            [] => return json,
            [b'N', b'a', b'N', rest @ ..] if !in_string => {
                json.extend(b"null");
                rest
            }
            [b'\\', escaped, rest @ ..] => {
                json.extend([b'\\', *escaped]);
                rest
            }
            [byte, rest @ ..] => {
                in_string ^= *byte == b'"';
                json.push(*byte);
                rest
            }
        };
    }
}

/// Reads one message with its bytes, or `None` if the input ends first.
pub(super) fn read_message(input: &mut impl BufRead) -> Outcome<Option<Message>> {
    let Some(mut message) = read_json::<Message>(input)? else { return Ok(None) };
    if message.byte_count > MAX_MESSAGE_BYTES {
        return Err(size_limit_error());
    }
    message.bytes.reserve_exact(message.byte_count);
    let read_count = input.take(message.byte_count as u64).read_to_end(&mut message.bytes)?;
    Ok((read_count == message.byte_count).then_some(message))
}

fn size_limit_error() -> crate::BoxError {
    format!("a message is over the limit of {} MiB", MAX_MESSAGE_BYTES >> 20).into()
}

pub(super) fn write_command(output: &mut impl Write, command: &Command) -> io::Result<()> {
    serde_json::to_writer(&mut *output, command)?;
    output.write_all(b"\nend\n")?;
    if let Command::Emit(emit) = command { output.write_all(&emit.bytes) } else { Ok(()) }
}
