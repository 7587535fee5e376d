//! Runs this program as one bolt of a Java topology, whose tuples are JSON values with named fields.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::encoded_batch::{BatchHeader, PayloadInfo};
use super::inbox::{Delivery, Inbox};
use super::java_values::to_java;
use super::outbox::Outbox;
use super::protocol::{Command, Emit, Fields, Handshake, Message};
use super::remote_input::{RemoteInput, Transport};
use super::remote_output::{fail_unencodable, for_each_run};
use super::shell::{Shell, default_config, start_job};
use crate::channel::batch::Batch;
use crate::channel::outlet::Outlet;
use crate::cluster::errors::{build_error, unsupported_topology};
use crate::cluster::held_acks::check_stateful_stages;
use crate::cluster::layout::LayoutSettings;
use crate::error::run_user_code;
use crate::metrics::TaskMetrics;
use crate::topology::wiring::Wiring;
use crate::{Error, Outcome, Stream, Topology};

/// Back-pressure applies once this many commands are queued in the outbox.
const MAX_QUEUED_COMMANDS: usize = 4096;

/// The component and the stream of Storm's tick tuples.
const TICK_COMPONENT: &str = "__system";
const TICK_STREAM: &str = "__tick";

/// Runs this program as a shell bolt of a Java topology, and returns when Storm closes its input.
///
/// `build` connects the bolt's inputs, through any stages, to its outputs. An input tuple is acked once every tuple
/// derived from it is processed or emitted, and failed if any of them fails. From this call on, the program's output
/// goes to the worker's log.
///
/// ```no_run
/// # use serde::{Deserialize, Serialize};
/// #[derive(Deserialize)]
/// struct Line { text: String }
///
/// #[derive(Serialize)]
/// struct Length { text: String, length: usize }
///
/// spoutline::cluster::shell_bolt(|java| {
///     let lengths = java.input().map(|Line { text }| Length { length: text.len(), text });
///     java.output("default", lengths);
///     Ok(())
/// })?;
/// # Ok::<(), spoutline::Error>(())
/// ```
///
/// # Errors
/// `build` or the job has failed. The error is reported to Storm, which restarts the worker once the program exits.
pub fn shell_bolt(build: impl FnOnce(&JavaTopology<'_>) -> Outcome) -> Result<(), Error> {
    let shell = Shell::open()?;
    let (handshake, context) = (&shell.handshake, &shell.handshake.context);
    let (inbox, outbox) = (Inbox::default(), shell.outbox.clone());
    let transport = Arc::new(Transport { inbox, outbox, cuts: Vec::new(), has_remote_output: true });
    let (topology, sources) = (Topology::with_mode(context.component.clone(), true), RefCell::default());
    let java = JavaTopology { topology, handshake, transport: transport.clone(), sources };
    let built = run_user_code(&context.component, || Ok(build(&java).map_err(build_error)));
    let JavaTopology { topology, sources, .. } = java;
    let job = built.and_then(|built| {
        built?;
        let (name, nodes) = topology.finish()?;
        let mut settings = LayoutSettings::default();
        settings.timeout = handshake.get_timeout().unwrap_or(settings.timeout);
        check_stateful_stages(&nodes.0, settings).map_err(unsupported_topology(&name))?;
        let ((index, count), mut local_tasks) = (context.get_task_position(), nodes.local_tasks());
        for local in &mut local_tasks {
            local.share = Some((index * local.tasks.len(), count * local.tasks.len()));
        }
        start_job(name, nodes, Wiring::new(local_tasks), &default_config())
    });
    let demultiplexer =
        JavaDemultiplexer { transport: transport.clone(), sources: sources.take(), fields: context.inputs.clone() };
    let restart = || Err(Error::config("cluster: a Java topology's input does not end"));
    shell.run_bolt(job, &transport.inbox, move |message| demultiplexer.dispatch(message), restart)
}

/// Identifies a stream of the Java topology.
#[derive(PartialEq)]
struct StreamId {
    component: String,
    stream: String,
}

/// The Java topology that contains a [`shell_bolt`].
///
/// A tuple's fields are matched by name to those of a struct or a map. A tuple that cannot be deserialized fails.
pub struct JavaTopology<'a> {
    topology: Topology,
    handshake: &'a Handshake,
    transport: Arc<Transport>,
    /// The stream that each inbox queue receives. `None` stands for all streams that no other queue receives.
    sources: RefCell<Vec<Option<StreamId>>>,
}

impl JavaTopology<'_> {
    /// The tuples that the bolt subscribes to, except those that [`input_from`](Self::input_from) takes.
    pub fn input<T: DeserializeOwned + Send + 'static>(&self) -> Stream<T> {
        self.add_input("input", None)
    }

    /// The tuples of one stream, such as `default`, of one component.
    pub fn input_from<T: DeserializeOwned + Send + 'static>(&self, component: &str, stream: &str) -> Stream<T> {
        let source = StreamId { component: component.into(), stream: stream.into() };
        let input = self.add_input(&format!("{component}.{stream}"), Some(source));
        if !self.handshake.context.inputs.get(component).is_some_and(|from| from.contains_key(stream)) {
            input.refuse(format!("the Java topology does not send this bolt stream `{stream}` of `{component}`"));
        }
        input
    }

    /// Storm's tick tuples, if `topology.tick.tuple.freq.secs` is set. Without this call they are acked and dropped.
    pub fn ticks(&self) -> Stream<()> {
        self.add_input("ticks", Some(StreamId { component: TICK_COMPONENT.into(), stream: TICK_STREAM.into() }))
    }

    /// Emits `tuples`, anchored, on the stream that the Java side has declared as `stream`, such as `default`.
    pub fn output<T: Serialize + Send + 'static>(&self, stream: &str, tuples: Stream<T>) {
        let fields = self.handshake.context.outputs.get(stream).cloned().unwrap_or_else(|| {
            tuples.refuse(format!("the Java topology declares no stream `{stream}` for this bolt"));
            Vec::new()
        });
        let (outbox, stream) = (self.transport.outbox.clone(), stream.to_owned());
        tuples.connect_outlets(move |cx| JavaOutput {
            outbox: outbox.clone(),
            stream: stream.clone(),
            fields: fields.clone(),
            metrics: cx.metrics.clone(),
            waker: cx.waker(),
        });
    }

    /// Returns the topology setting `key`.
    pub fn conf(&self, key: &str) -> Option<&Value> {
        self.handshake.conf.get(key)
    }

    fn add_input<T: DeserializeOwned + Send + 'static>(&self, name: &str, source: Option<StreamId>) -> Stream<T> {
        let (transport, queue) = (self.transport.clone(), self.sources.borrow().len());
        self.sources.borrow_mut().push(source);
        let decode = |bytes: &mut &[u8]| {
            let tuple = serde_json::from_slice(std::mem::take(bytes));
            tuple.map_err(|error| format!("the tuple does not match the bolt's input type: {error}").into())
        };
        self.topology
            .add_source_task(name, move |outlet, cx| RemoteInput::new(transport.clone(), queue, 1, decode, outlet, cx))
    }
}

impl fmt::Debug for JavaTopology<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the Java topology around `{}`", self.handshake.context.component)
    }
}

/// Converts each tuple to a JSON object with its field names, and adds it to the inbox queue for its stream.
struct JavaDemultiplexer {
    transport: Arc<Transport>,
    sources: Vec<Option<StreamId>>,
    fields: HashMap<String, Fields>,
}

impl JavaDemultiplexer {
    fn dispatch(&self, Message { id, component, stream, tuple, .. }: Message) -> Outcome {
        let source = StreamId { component: component.unwrap_or_default(), stream };
        let StreamId { component, stream } = &source;
        let is_tick = component == TICK_COMPONENT && stream == TICK_STREAM;
        let own_queue = self.sources.iter().position(|other| other.as_ref() == Some(&source));
        let default_queue = || self.sources.iter().position(Option::is_none).filter(|_| !is_tick);
        let Some(queue) = own_queue.or_else(default_queue) else {
            if !is_tick {
                return Err(format!("no input receives stream `{stream}` of `{component}`").into());
            }
            self.transport.outbox.push_command(Command::Ack { id });
            return Ok(());
        };
        let names = self.fields.get(component).and_then(|streams| streams.get(stream)).filter(|_| !is_tick);
        let named = names.map(|names| names.iter().zip(&tuple).collect::<BTreeMap<_, _>>());
        let payload = PayloadInfo { tuple_count: 1, attempt: 1, tracked: true, slice: None };
        let (header, bytes) = (BatchHeader { payload, ..BatchHeader::default() }, serde_json::to_vec(&named)?);
        let delivery = Delivery { id: Some(id), header, bytes, offset: 0, receipt: None, received_at: Instant::now() };
        self.transport.inbox.deliver(queue, delivery);
        Ok(())
    }
}

/// Emits each item as one Storm tuple, with its values in the declared field order.
struct JavaOutput {
    outbox: Arc<Outbox>,
    stream: String,
    fields: Vec<String>,
    metrics: Arc<TaskMetrics>,
    waker: Waker,
}

impl JavaOutput {
    fn to_values(&self, item: &impl Serialize) -> Outcome<Vec<Value>> {
        let Self { stream, fields, .. } = self;
        let Value::Object(mut named) = to_java(item)? else {
            return Err(format!("stream `{stream}` needs a struct or a map with the fields {fields:?}").into());
        };
        let missing = |field| format!("stream `{stream}` has a field `{field}`, and the tuple has none");
        let values = fields.iter().map(|field| named.remove(field).ok_or_else(|| missing(field)));
        let values = values.collect::<Result<_, _>>()?;
        match named.keys().next() {
            Some(extra) => Err(format!("the tuple has a field `{extra}`, and stream `{stream}` has none").into()),
            None => Ok(values),
        }
    }
}

impl<T: Serialize> Outlet<T> for JavaOutput {
    fn send(&mut self, batch: &mut Batch<T>) -> Outcome {
        batch.tail = Default::default();
        for_each_run(batch, |items, slots, token| {
            for (index, item) in items.iter().enumerate() {
                match self.to_values(item) {
                    Ok(tuple) => self.outbox.update(|state| {
                        let (stream, anchors) = (self.stream.clone(), state.get_anchor_ids(token));
                        state.commands.push(Command::Emit(Emit { stream, tuple, anchors, ..Emit::default() }));
                    }),
                    Err(error) => fail_unencodable(&self.metrics, token, slots.get(index).copied().unwrap_or(0), error),
                }
            }
        });
        Ok(())
    }

    fn room(&mut self) -> Outcome<usize> {
        let state = &mut *self.outbox.state.lock();
        let capacity = MAX_QUEUED_COMMANDS.saturating_sub(state.commands.len());
        if capacity == 0 {
            state.blocked.register(&self.waker);
        }
        Ok(capacity)
    }

    fn get_backlog_len(&self) -> usize {
        0
    }
}
