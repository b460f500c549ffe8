//! Lodestone's control plane. docs/architecture.md shows how the modules fit together.

pub mod config;

pub mod dataplane;

pub mod health;

pub mod net;

pub mod plan;

pub mod pool;

pub mod probe_road;

pub mod slow_path;

pub mod store;

mod sys;

mod task;
