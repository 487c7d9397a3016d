//! Knative's admin port, which user containers call from their preStop hook, and anteroom's controller asks.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use super::Unready;
use crate::proxy::{Handler, ProxyRequest, document, drain::Drain, not_found};

pub fn hook(drain: &'static Drain, unready: &'static Unready) -> Handler {
    Arc::new(move |call: ProxyRequest| {
        Box::pin(async move {
            let response = match call.request.head.path() {
                b"/wait-for-drain" => {
                    drain.hook().await;
                    Response::new(Bytes::new())
                }
                // `null` if nothing is known to be wrong.
                b"/anteroom/unready" => document("application/json", serde_json::json!(unready.cause()).to_string()),
                _ => not_found(),
            };
            Ok(call.answer(response))
        })
    })
}
