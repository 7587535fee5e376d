//! A stage's output port. The builder connects it to the next stage, and the stage resolves it to outlets at startup.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::api::settings::Settings;
use crate::channel::outlet::Outlet;
use crate::task::Map;
use crate::{Context, Error};

/// The outlets of a port, one for each task of the sending stage.
pub(crate) type Outlets<T> = Vec<Box<dyn Outlet<T>>>;

type Connection<T> = Box<dyn FnOnce(&[Context], Settings) -> Result<Outlets<T>, Error> + Send>;

pub(super) type ConnectionCheck = Box<dyn Fn(&str) -> Option<String> + Send>;

/// Exposes a tuple's `Debug` implementation for the debug log.
type DebugFormatter<T> = fn(&T) -> &dyn std::fmt::Debug;

pub(crate) struct Port<T>(Arc<Mutex<State<T>>>);

struct State<T> {
    connection: Option<Connection<T>>,
    formatter: Option<DebugFormatter<T>>,
    /// Whether it leads only to another port of the same stage, which then writes the debug log.
    is_internal: bool,
}

impl<T: Send + 'static> Port<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(State { connection: None, formatter: None, is_internal: false })))
    }

    /// Returns two handles to a new port: one for the stream, and one for the stage that resolves it.
    pub(crate) fn pair() -> (Self, Self) {
        let port = Self::new();
        (port.clone(), port)
    }

    /// Returns a check that, given the sending stage's name, yields an error message if the stream was dropped
    /// unconnected.
    pub(super) fn check_connected(&self) -> ConnectionCheck {
        let state = Arc::downgrade(&self.0);
        Box::new(move |stage| {
            let dropped = state.strong_count() == 1 && state.upgrade()?.lock().connection.is_none();
            dropped.then(|| describe_unconnected::<T>(stage))
        })
    }

    pub(super) fn set_formatter(&self, formatter: DebugFormatter<T>) {
        self.0.lock().formatter = Some(formatter);
    }

    pub(crate) fn connect(self, make: impl FnOnce(&[Context], Settings) -> Result<Outlets<T>, Error> + Send + 'static) {
        self.0.lock().connection = Some(Box::new(make));
    }

    /// Connects this port to `next`, applying `wrap` to each outlet of `next`.
    pub(super) fn connect_through<U: Send + 'static>(
        self,
        next: Port<U>,
        wrap: impl Fn(Box<dyn Outlet<U>>, &Context, Settings) -> Box<dyn Outlet<T>> + Send + 'static,
    ) {
        self.0.lock().is_internal = true;
        self.connect(move |contexts, settings| {
            let outlets = next.resolve(contexts, settings)?.into_iter().zip(contexts);
            Ok(outlets.map(|(outlet, cx)| wrap(outlet, cx, settings)).collect())
        });
    }

    /// Builds one outlet for each of the sending stage's `contexts`.
    pub(crate) fn resolve(self, contexts: &[Context], settings: Settings) -> Result<Outlets<T>, Error> {
        let (connection, formatter, is_internal) = {
            let mut state = self.0.lock();
            (state.connection.take(), state.formatter, state.is_internal)
        };
        let Some(connection) = connection else {
            return Err(Error::config(describe_unconnected::<T>(contexts[0].stage())));
        };
        let outlets = connection(contexts, settings)?;
        if !settings.debug || is_internal {
            return Ok(outlets);
        }
        let add_log = |(outlet, cx): (_, &Context)| {
            let (stage, task) = (cx.metrics.stage.clone(), cx.index);
            Box::new(Map::new(outlet, move |item| {
                match formatter {
                    Some(formatter) => log::debug!("{stage}[{task}] emits {:?}", formatter(&item)),
                    None => log::debug!("{stage}[{task}] emits a {}", std::any::type_name::<T>()),
                }
                item
            })) as _
        };
        Ok(outlets.into_iter().zip(contexts).map(add_log).collect())
    }
}

fn describe_unconnected<T>(stage: &str) -> String {
    let (item, advice) = (std::any::type_name::<T>(), "end it in a sink, such as `sink::discard()`");
    format!("a stream of `{item}` from stage `{stage}` is not connected; {advice}")
}

impl<T> Clone for Port<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
