//! The port that user containers call from their preStop hook.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use crate::proxy::{Handler, ProxyRequest, drain::Drain, not_found};

pub fn hook(drain: &'static Drain) -> Handler {
    Arc::new(move |call: ProxyRequest| {
        Box::pin(async move {
            if call.request.head.path() != b"/wait-for-drain" {
                return Ok(call.answer(not_found()));
            }
            drain.hook().await;
            Ok(call.answer(Response::new(Bytes::new())))
        })
    })
}
