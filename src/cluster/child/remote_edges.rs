//! Builds this process's end of each edge between its piece and another.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoded_batch::decode;
use super::remote_input::{RemoteInput, Transport};
use super::remote_output::RemoteOutput;
use crate::Stream;
use crate::topology::port::Port;
use crate::topology::wiring::{LocalTasks, Source, Wiring};

impl<T: Serialize + DeserializeOwned + Send + 'static, P> Stream<T, P> {
    /// Allows the edge to the next stage to cross machines on a cluster. It has no effect in a local job.
    ///
    /// Stages that no portable edge separates run in one process. Tuples are serialized as MessagePack.
    pub fn portable(mut self) -> Self {
        self.sources.iter_mut().for_each(|source| source.connect_remote = Some(connect_remote_edge));
        self
    }
}

/// Builds this process's end of a portable `edge` whose other end is in another process.
fn connect_remote_edge<T: Serialize + DeserializeOwned + Send + 'static>(
    wiring: &mut Wiring,
    edge: (usize, usize),
    Source { node, port, grouping, .. }: Source<T>,
) -> Option<(usize, Port<T>)> {
    let transport: Arc<Transport> = Arc::clone(wiring.remote_edges.as_ref()?.downcast_ref()?);
    let cut = transport.cuts.iter().find(|cut| cut.edge == edge)?.clone();
    let (target_node, _) = edge;
    let target = wiring.local_tasks[target_node].clone();
    if !target.tasks.is_empty() {
        let name = format!("{} from {}", target.name, wiring.local_tasks[node].name).into();
        let ((port, input_port), first_queue) = (Port::pair(), transport.get_first_queue(&cut));
        let stage =
            wiring.add_source_stage(&LocalTasks { name, blocking: false, ..target }, move |contexts, settings| {
                let tasks = input_port.resolve(contexts, settings)?.into_iter().zip(contexts).zip(first_queue..);
                let create_input = |((outlet, cx), queue)| {
                    Box::new(RemoteInput::new(transport.clone(), queue, cut.senders, decode::<T>, outlet, cx)) as _
                };
                Ok(tasks.map(create_input).collect())
            });
        return Some((stage, port));
    }
    port.connect(move |contexts, _| {
        let outputs = contexts.iter().map(|cx| {
            let grouping = grouping.as_ref().map(|make| make());
            Box::new(RemoteOutput::new(transport.outbox.clone(), &cut, target.name.clone(), grouping, cx)) as _
        });
        Ok(outputs.collect())
    });
    None
}
