//! The route options that wrap each item: with its request, its principal, or a slot for its reply.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::content::Content;
use super::options::{Decoder, ItemHooks, ReplyWhen};
use super::route::Route;
use crate::Call;
use crate::http::{Principal, RequestInfo, Response};

/// An item with the request that brought it. See [`Route::with_request`].
#[derive(Clone, Debug)]
pub struct Received<T> {
    /// The decoded item.
    pub item: T,
    /// The headers, query, path parameters, peer, certificate and principal. The items of one body share it.
    pub request: RequestInfo,
}

/// An item with the identity of its sender. See [`Route::with_principal`].
#[derive(Clone, Debug)]
pub struct Identified<T> {
    /// The decoded item.
    pub item: T,
    /// `None` if no [`Auth`](crate::net::Auth) rule of the route has yielded a principal.
    pub principal: Option<Principal>,
}

/// The item of a [webhook route](super::HttpListener::webhook).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery<T> {
    /// The decoded payload.
    pub item: T,
    /// The sender's name for the kind of event, such as GitHub's `push` or Shopify's `orders/create`.
    pub event_type: Option<String>,
    /// The id that the sender keeps in each retry of this delivery.
    pub id: Option<String>,
}

macro_rules! impl_deref_to_item {
    ($($wrapper:ident),+) => {$(
        impl<T> Deref for $wrapper<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.item
            }
        }

        impl<T> DerefMut for $wrapper<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.item
            }
        }
    )+};
}

impl_deref_to_item!(Received, Identified, Delivery);

impl<T: Send + 'static> Route<T> {
    /// Pairs each item with its request's headers, query, path parameters, peer, client certificate and principal.
    ///
    /// In a job with a state directory, items have only the headers and query parameters that
    /// [`journal_fields`](Self::journal_fields) lists, and the job fails to start without that call.
    pub fn with_request(mut self) -> Route<Received<T>> {
        self.options.items_have_head = true;
        let item_fields = Arc::clone(&self.options.item_fields);
        self.wrap_items(move |content, items, received| {
            let request = content.request.with_access_log(None);
            let head = item_fields.get().map(|fields| fields.select(&request, &[]));
            let request = head.as_ref().map_or(request, |head| request.with_head(head)).to_info();
            received.extend(items.into_iter().map(|item| Received { item, request: request.clone() }));
        })
    }

    /// Pairs each item with the principal that the route's [`Auth`](crate::net::Auth) has yielded.
    ///
    /// A journal stores the principal's name, claims and expiry time, and never its credential.
    pub fn with_principal(mut self) -> Route<Identified<T>> {
        self.options.items_have_principal = true;
        self.wrap_items(|content, items, identified| {
            let principal = content.request.principal();
            identified.extend(items.into_iter().map(|item| Identified { item, principal: principal.cloned() }));
        })
    }

    /// Makes each item a [`Call`], so that any stage can set the response to its request.
    ///
    /// The response is sent once the item is processed, also in a job with a state directory. If no stage replies, it
    /// is 204. A body with several items gets 400. This option sets [`ReplyWhen::Processed`], and needs it.
    ///
    /// ```
    /// use spoutline::net::Response;
    /// use spoutline::{Call, HttpListener, Topology, sink};
    ///
    /// let listener = HttpListener::bind(0)?;
    /// let topology = Topology::new("double");
    /// let reply = |call: Call<u32, Response>| call.reply(Response::json(&(u64::from(*call) * 2)));
    /// topology.spout("in", listener.json::<u32>("/double").with_reply()).sink("reply", sink::for_each(reply));
    /// # Ok::<(), spoutline::Error>(())
    /// ```
    pub fn with_reply(mut self) -> Route<Call<T, Response>> {
        (self.options.answers_calls, self.options.reply_when) = (true, ReplyWhen::Processed);
        let mut route = self.wrap_items(|_, items, calls: &mut Vec<Call<T, Response>>| {
            calls.extend(items.into_iter().map(|item| Call { item, slot: None }));
        });
        route.hooks.set_slot = Some(Arc::new(|call, slot| call.slot = Some(slot)));
        route
    }

    /// Returns this route with items of type `W`. `wrap` appends a `W` for each item of a body.
    fn wrap_items<W: DerefMut<Target = T> + Send + 'static>(
        self,
        wrap: impl Fn(&Content<'_>, Vec<T>, &mut Vec<W>) + Send + Sync + 'static,
    ) -> Route<W> {
        let Self { decoder, hooks: ItemHooks { validate, set_slot }, options, lease, .. } = self;
        let decoder: Decoder<W> = Arc::new(move |content, wrapped| {
            let mut items = Vec::new();
            decoder(content, &mut items).map(|()| wrap(content, items, wrapped))
        });
        let mut route = Route::new(lease, options, decoder);
        if let Some(validate) = validate {
            route.hooks.validate = Some(Arc::new(move |request, wrapped| validate(request, &**wrapped)));
        }
        if let Some(set_slot) = set_slot {
            route.hooks.set_slot = Some(Arc::new(move |wrapped, slot| set_slot(&mut **wrapped, slot)));
        }
        route
    }
}
