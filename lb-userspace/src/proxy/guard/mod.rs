//! What decides whether a request may go on. None of it does I/O.

mod api_keys;
mod breaker;
mod jwt;
mod rate_limit;
mod signatures;

pub use api_keys::ApiKeys;
pub use breaker::Breaker;
pub use jwt::JwtCheck;
pub use rate_limit::Limiter;
