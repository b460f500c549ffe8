//! Takes health checks along the road that clients take: to the VIP, through the tunnel, to one
//! chosen backend.
//!
//! A socket cannot dial a VIP that its own host holds, so it dials a stand-in address behind a
//! TUN device. We put the VIP in its place and have the XDP program wrap the packet. The backend
//! answers directly, XDP punts the reply, and we write it into the TUN as the stand-in's.

mod device;
mod road;
mod table;
mod translate;

pub use road::ProbeRoad;
