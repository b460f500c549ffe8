//! `lodestone proxy`, on one host's loopback, with curl, wrk, h2load, grpcurl and openssl as clients.

mod app;
mod balancing;
mod config;
mod failures;
mod guards;
mod lifecycle;
mod limits;
mod protocols;
mod rig;
mod routing;
mod tls;
mod wire;
