//! The stated limits. docs/config.md lists them.

use std::time::Duration;

pub const FILE_BYTES: usize = 16 << 20;
pub const NAME_LENGTH: usize = 63;
pub const INTERFACES: usize = 64;
pub const RESOLVERS: usize = 16;
pub const BALANCERS: usize = 1024;
pub const ETCD_ENDPOINTS: usize = 16;
pub const LISTENS: usize = 16_384;
/// In one service.
pub const EXCEPT_PORTS: usize = 64;
/// Each entry of `except_ports` counts once for every range of its service.
pub const EXCEPTIONS: usize = 65_536;
pub const POOLS: usize = 1024;
pub const POOLS_IN_SPLIT: usize = 6;
pub const BACKENDS_IN_POOL: usize = 4096;
pub const BACKENDS: usize = 32_000;
pub const CHECKS_IN_POOL: usize = 8;
pub const STATUSES: usize = 64;
pub const WEIGHT: u32 = 65_535;
pub const TABLE_SIZE: u32 = 655_373;
pub const MIN_SLOTS_PER_BACKEND: usize = 2;
pub const VIRTUAL_NODES: u32 = 1000;
pub const QUIC_ID_BYTES: usize = 8;
pub const FLOWS: u32 = 128_000_000;
pub const NAT_FLOWS: u32 = 16_777_216;
/// The flow table's coarse clock cannot tell longer times apart.
pub const FLOW_TIMEOUT: Duration = Duration::from_secs(3 * 3600);
/// Any other duration.
pub const DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

pub const WORKERS: usize = 256;
/// Over all sites, and again over all DNS servers.
pub const SITE_LISTENS: usize = 256;
/// In one site, which tries them in order.
pub const ROUTES: usize = 1024;
pub const ALL_ROUTES: usize = 16_384;
/// Hosts, methods, headers or parameters in one list of a route.
pub const CONDITIONS: usize = 64;
pub const CERTIFICATES: usize = 1024;
pub const RATE_LIMITS: usize = 8;
pub const RETRIES: u8 = 10;
pub const HEADER_BYTES: usize = 256 << 10;
pub const HOOK_BODY_BYTES: usize = 16 << 20;

/// Over all DNS servers; also of their zones.
pub const DNS_NAMES: usize = 16_384;
/// Addresses in one answer.
pub const ANSWERS: usize = 64;
/// In one server; also of the addresses of one.
pub const NAME_SERVERS: usize = 13;
/// In one server.
pub const REGIONS: usize = 256;
/// Over all regions of all servers.
pub const PREFIXES: usize = 262_144;
/// Continents, countries or subdivisions in one list.
pub const AREAS: usize = 1024;
