//! One request, from its head to its response: normalise, route, guard, forward.

use std::{
    convert::Infallible,
    rc::Rc,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use hyper::{
    Method, Request, Response, StatusCode, Version,
    body::{Body, Incoming},
    header::{self, HeaderValue},
    http::request::Parts,
    upgrade::OnUpgrade,
};
use tokio::task::spawn_local;

use super::{
    client::Client,
    download::{Content, Download},
    headers::{self, FORWARDED_USER, REQUEST_ID},
    hook,
    request::{self, Facts},
    routing::{self, KeyValue},
    sticky::Cookie,
    tunnel,
};
use crate::{
    config::http::Key,
    proxy::{
        live::{Rejection, Route, Site},
        upstream::{Call, Choice, Forwarded, Relayed, Upload},
    },
};

type Reply = Response<Content>;

struct Exchange<'a> {
    client: &'a Rc<Client>,
    site: &'a Site,
    route: &'a Route,
    head: &'a mut Parts,
    facts: Facts,
}

pub fn answer(
    client: Rc<Client>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Download>, Infallible>> {
    // Here, on the connection's own task, which then learns at once whether to say goodbye.
    let (site, in_flight) = (client.current_site(), client.activity.begin_request());
    let (mut head, body) = request.into_parts();
    client.activity.set_owes_body(!body.is_end_stream());
    async move {
        let mut id = client.worker.request_id();
        let mut reply = match request::normalise(&mut head, &mut id, &client, &site) {
            Err(fault) => reject(&site, fault),
            Ok(_) if site.settings.health_path.as_deref() == Some(head.uri.path()) => {
                health(&client)
            }
            Ok(facts) => match routing::find(&site.routes, &head) {
                None => reject(&site, Rejection::NoRoute),
                Some(route) => {
                    let (client, site, head) = (&client, &**site, &mut head);
                    let mut exchange = Exchange { client, site, route, head, facts };
                    let mut reply = exchange.run(body).await.unwrap_or_else(|it| reject(site, it));
                    headers::change(reply.headers_mut(), &route.response_headers);
                    route.responses.count(reply.status());
                    reply
                }
            },
        };
        reply.headers_mut().insert(REQUEST_ID, id);
        if let (&Method::HEAD, Content::Own(text)) = (&head.method, reply.body_mut()) {
            // In HTTP/2, hyper would send it.
            let length = std::mem::take(text).len();
            reply.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
        let goes_on = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        if goes_on {
            // What follows belongs to the tunnel.
            client.activity.set_owes_body(false);
        } else if client.is_leaving.get() && head.version != Version::HTTP_2 {
            reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        headers::recycle(head.headers);
        Ok(reply.map(|content| Download::new(content, client, in_flight)))
    }
}

impl Exchange<'_> {
    async fn run(&mut self, body: Incoming) -> Result<Reply, Rejection> {
        let Self { client, site, route, .. } = *self;
        let policy = &route.settings.policy;
        // Limits by client come first, so that they also bound the guessing of credentials.
        if let Err(wait) = self.limit(|key| *key != Key::User) {
            return Ok(too_many(site, wait));
        }
        if !self.authenticate() {
            return Ok(unauthorized(site, route));
        }
        if let Err(wait) = self.limit(|key| *key == Key::User) {
            return Ok(too_many(site, wait));
        }

        // A gRPC stream may rest between messages.
        let (may_rest, wait) = (self.facts.is_grpc, || client.activity.wait());
        let upload = Upload::new(body, site.settings.limits.body_bytes, may_rest, wait)?;
        if let (Some(hook), Some(pool)) = (&policy.hook, &route.hook_pool)
            && let Some(refusal) =
                Box::pin(hook::ask(&client.worker, hook, pool, self.head, &upload)).await?
        {
            site.counters.reject(Rejection::HookDenied);
            return self.relay(refusal);
        }

        let hash = policy.hash.as_ref().map_or_else(
            || fastrand::u32(..),
            |key| KeyValue::of(key, self.head, self.facts.client).pool_hash(),
        );
        let cookie = policy.sticky.as_ref().and_then(|it| Cookie::find(&self.head.headers, it));
        let cookie = cookie.unwrap_or(Cookie { hash, tokens: Vec::new() });
        self.prepare()?;
        let pool = route.destination.pool(cookie.hash);
        let call = Call {
            worker: &client.worker,
            pool,
            head: self.head,
            upload: &upload,
            choice: Choice { hash: cookie.hash, tokens: &cookie.tokens },
            timeout: policy.response_timeout(self.facts.is_grpc),
            retries: policy.retries,
            is_grpc: self.facts.is_grpc,
            is_websocket: self.facts.is_websocket,
            can_splice: client.pipes.get().is_some(),
        };
        let forwarded = call.send().await?;
        let token = forwarded.lease.target().token;
        let mut reply = self.relay(forwarded)?;
        if let Some(sticky) = &policy.sticky
            && let Some(line) =
                cookie.renewed(token, &pool.view.load(), sticky, self.facts.is_https)
        {
            reply.headers_mut().append(header::SET_COOKIE, line);
        }
        Ok(reply)
    }

    fn limit(&self, is_due: impl Fn(&Key) -> bool) -> Result<(), Duration> {
        self.route.limiters.iter().filter(|limiter| is_due(&limiter.by)).try_for_each(|limiter| {
            let key = KeyValue::of(&limiter.by, self.head, self.facts.client);
            limiter.admit(key.by_subscriber(), Instant::now())
        })
    }

    /// Either kind of credential will do.
    fn authenticate(&mut self) -> bool {
        let Route { jwt, api_keys, settings, .. } = self.route;
        if jwt.is_none() && api_keys.is_none() {
            return true;
        }
        let headers = &mut self.head.headers;
        let by_key =
            api_keys.as_ref().zip(settings.policy.api_keys.as_ref()).and_then(|(keys, it)| {
                let user = keys.user(headers.get(&it.header)?.as_bytes())?;
                headers.remove(&it.header);
                Some(user)
            });
        let by_token = || {
            // A backend might read a second line, which nobody checked.
            let mut lines = headers.get_all(header::AUTHORIZATION).iter();
            let line = lines.next().filter(|_| lines.next().is_none())?;
            let (scheme, token) = line.as_bytes().split_at_checked("bearer ".len())?;
            jwt.as_ref()
                .filter(|_| scheme.eq_ignore_ascii_case(b"bearer "))?
                .user(token.trim_ascii())
        };
        let Some(user) = by_key.or_else(by_token) else { return false };
        if !user.is_empty() {
            headers.insert(FORWARDED_USER, user);
        }
        true
    }

    /// Makes the head into what the backend is to see.
    fn prepare(&mut self) -> Result<(), Rejection> {
        let Self { route, head, facts, .. } = self;
        if let Some(start) = &route.settings.rewrite {
            let rest = routing::below(head.uri.path(), &route.settings.when.path);
            head.uri = request::with_path(&head.uri, start, rest.unwrap_or_default())?;
        }
        headers::change(&mut head.headers, &route.request_headers);
        if facts.is_websocket {
            headers::offer_websocket(&mut head.headers);
        }
        Ok(())
    }

    fn relay(&mut self, Forwarded { mut response, lease }: Forwarded) -> Result<Reply, Rejection> {
        let hop = headers::remove_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response.map(|body| Content::Relayed { body, lease }));
        }
        let near = self.head.extensions.remove::<OnUpgrade>();
        let near = near.filter(|_| self.facts.is_websocket && hop.is_websocket);
        let (mut head, Relayed::Http1(exchange)) = response.into_parts() else {
            return Err(Rejection::BackendFailed);
        };
        let (near, far) = near.zip(exchange.upgrade()).ok_or(Rejection::BackendFailed)?;
        spawn_local(tunnel::websocket(self.client.clone(), near, far, lease));
        headers::offer_websocket(&mut head.headers);
        Ok(Response::from_parts(head, Content::Own(Default::default())))
    }
}

fn health(client: &Client) -> Reply {
    match client.worker.shared.withdrawn.load(Relaxed) {
        true => own(StatusCode::SERVICE_UNAVAILABLE, "withdrawn"),
        false => own(StatusCode::OK, "ok"),
    }
}

fn too_many(site: &Site, wait: Duration) -> Reply {
    let mut reply = reject(site, Rejection::RateLimited);
    reply.headers_mut().insert(header::RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
    reply
}

fn unauthorized(site: &Site, route: &Route) -> Reply {
    let mut reply = reject(site, Rejection::Unauthorized);
    let scheme = if route.jwt.is_some() { "Bearer" } else { "ApiKey" };
    reply.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(scheme));
    reply
}

fn reject(site: &Site, fault: Rejection) -> Reply {
    site.counters.reject(fault);
    own(fault.status(), fault.meaning())
}

fn own(status: StatusCode, text: &str) -> Reply {
    let mut reply = Response::new(Content::Own(format!("{text}\n").into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}
