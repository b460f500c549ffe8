//! Every reason for which the proxy itself ends a request or a connection.

use hyper::StatusCode;

macro_rules! rejections {
    ($($variant:ident $name:literal $status:ident $meaning:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Rejection {
            $($variant,)+
        }

        impl Rejection {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// The answer, where the client can be given one.
            pub fn status(self) -> StatusCode {
                match self {
                    $(Self::$variant => StatusCode::$status,)+
                }
            }

            /// Clients see it too, so it names no backend.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)+
                }
            }
        }
    };
}

rejections! {
    TooManyConnections "too-many-connections" SERVICE_UNAVAILABLE "the proxy has all the connections that it may",
    TlsHandshake "tls-handshake" BAD_REQUEST "the TLS handshake failed",
    SlowClient "slow-client" REQUEST_TIMEOUT "the client took too long to send or to read",
    QuietStream "quiet-stream" GATEWAY_TIMEOUT "nothing moved for too long",
    Malformed "malformed" BAD_REQUEST "the request is not valid HTTP",
    HeadersTooLarge "headers-too-large" REQUEST_HEADER_FIELDS_TOO_LARGE "the headers are too large or too many",
    BodyTooLarge "body-too-large" PAYLOAD_TOO_LARGE "the body is too large",
    BadFraming "bad-framing" BAD_REQUEST "it is not clear where the body ends",
    BadHost "bad-host" BAD_REQUEST "the request does not name exactly one host",
    BadPath "bad-path" BAD_REQUEST "the path is ambiguous",
    Connect "connect" METHOD_NOT_ALLOWED "CONNECT is not served",
    NoRoute "no-route" NOT_FOUND "no route matches",
    RateLimited "rate-limited" TOO_MANY_REQUESTS "too many requests",
    Unauthorized "unauthorized" UNAUTHORIZED "the credentials are missing or not valid",
    HookDenied "hook-denied" FORBIDDEN "the hook refused the request",
    HookFailed "hook-failed" SERVICE_UNAVAILABLE "the hook gave no verdict",
    BreakerOpen "breaker-open" SERVICE_UNAVAILABLE "the pool is resting after too many failures",
    PoolFull "pool-full" SERVICE_UNAVAILABLE "the pool has all the requests that it may",
    NoBackend "no-backend" SERVICE_UNAVAILABLE "no backend is usable",
    BackendFailed "backend-failed" BAD_GATEWAY "the backend gave no valid response",
    BackendTimeout "backend-timeout" GATEWAY_TIMEOUT "the backend did not respond in time",
}
