//! The sticky cookie: a version, a hash, and a token for the client's backend in each pool.
//!
//! A token is a keyed hash, so it reveals no address. A proxy with another key knows none of them,
//! and goes by the hash, for which the schedulers that hash choose alike on every proxy.

use hyper::{HeaderMap, header::HeaderValue};

use super::headers;
use crate::{config::http::Sticky, proxy::live::View};

const VERSION: &str = "1";
/// Routes to so many pools can share one cookie.
const MOST_TOKENS: usize = 8;

pub struct Cookie {
    pub hash: u32,
    pub tokens: Vec<u64>,
}

impl Cookie {
    pub fn find(headers: &HeaderMap, settings: &Sticky) -> Option<Self> {
        let mut fields =
            str::from_utf8(headers::cookie(headers, &settings.cookie)?).ok()?.split('.');
        fields.next().filter(|version| *version == VERSION)?;
        let hash = u32::from_str_radix(fields.next()?, 16).ok()?;
        let tokens = fields.take(MOST_TOKENS).map(|field| u64::from_str_radix(field, 16).ok());
        Some(Self { hash, tokens: tokens.collect::<Option<_>>()? })
    }

    /// The `Set-Cookie` that names `token` as the backend in this pool, unless the client has it.
    pub fn renewed(
        &self,
        token: u64,
        view: &View,
        settings: &Sticky,
        is_https: bool,
    ) -> Option<HeaderValue> {
        let is_here = |token: &&u64| view.by_token.contains_key(token);
        if self.tokens.iter().find(is_here) == Some(&token) {
            return None;
        }
        let tokens = [&token].into_iter().chain(self.tokens.iter().filter(|it| !is_here(it)));
        let mut text = format!("{}={VERSION}.{:08x}", settings.cookie, self.hash);
        text.extend(tokens.take(MOST_TOKENS).map(|token| format!(".{token:016x}")));
        text += "; Path=/; HttpOnly; SameSite=Lax";
        text.extend(settings.max_age.map(|age| format!("; Max-Age={}", age.as_secs())));
        text.extend(is_https.then_some("; Secure"));
        text.try_into().ok()
    }
}
