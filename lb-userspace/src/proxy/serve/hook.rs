//! Asks an outside service whether a request may go on.

use std::sync::Arc;

use hyper::{
    Method, Request,
    header::{self, HeaderName, HeaderValue},
    http::request::Parts,
};

use super::{Worker, headers};
use crate::{
    config::http::Hook,
    proxy::{
        live::{Pool, Rejection},
        upstream::{Call, Choice, Forwarded, Upload},
    },
};

const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

/// Returns the service's own refusal, if it gave one.
pub async fn ask(
    worker: &Worker,
    hook: &Hook,
    pool: &Arc<Pool>,
    head: &mut Parts,
    upload: &Upload,
) -> Result<Option<Forwarded>, Rejection> {
    hook.copy_headers.iter().for_each(|name| headers::remove_alike(&mut head.headers, name));
    let nothing = Upload::default();
    if let Some(most) = hook.body_bytes {
        upload.keep_whole(most).await?;
    }
    let call = Call {
        worker,
        pool,
        head: &question(hook, head)?,
        upload: if hook.body_bytes.is_some() { upload } else { &nothing },
        choice: Choice { hash: fastrand::u32(..), tokens: &[] },
        timeout: Some(hook.timeout),
        retries: 1,
        is_grpc: false,
        is_websocket: false,
        can_splice: false,
    };
    match call.send().await.map(|reply| (reply.response.status().as_u16(), reply)) {
        Ok((200..300, reply)) => {
            for name in &hook.copy_headers {
                for value in reply.response.headers().get_all(name) {
                    head.headers.append(name, value.clone());
                }
            }
            Ok(None)
        }
        Ok((300..500, reply)) => Ok(Some(reply)),
        _ if hook.fail_open => Ok(None),
        _ => Err(Rejection::HookFailed),
    }
}

/// In the form that Traefik and Caddy use, so that services made for them fit.
fn question(hook: &Hook, head: &Parts) -> Result<Parts, Rejection> {
    let (mut question, ()) = Request::new(()).into_parts();
    question.method = if hook.body_bytes.is_some() { Method::POST } else { Method::GET };
    question.uri = hook.path.parse().expect("the config checks it");
    question.headers = head.headers.clone();
    question.headers.remove(header::CONTENT_LENGTH);
    let text =
        |text: &str| HeaderValue::from_bytes(text.as_bytes()).map_err(|_| Rejection::BadPath);
    question.headers.insert(FORWARDED_METHOD, text(head.method.as_str())?);
    question.headers.insert(FORWARDED_URI, text(&head.uri.to_string())?);
    if let Some(host) = head.headers.get(header::HOST) {
        question.headers.insert(headers::FORWARDED_HOST, host.clone());
    }
    Ok(question)
}
