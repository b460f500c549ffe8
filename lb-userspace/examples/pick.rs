//! Chooses backends without XDP, by following one pool of a running daemon.
//!
//! `cargo build --example pick && sudo target/debug/examples/pick web alice bob carol`
//! shows where each key goes, and again whenever a backend comes, goes or fails.

use std::path::PathBuf;

use clap::Parser;
use lodestone::{api::DEFAULT_SOCKET, client::Client};

#[derive(Parser)]
struct Arguments {
    pool: String,
    #[arg(required = true)]
    keys: Vec<String>,
    #[arg(long, env = "LODESTONE_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { pool, keys, socket } = Arguments::parse();
    let mut client = Client::follow(socket, &pool).await?;
    loop {
        println!("usable backends of {pool}: {}", client.backends().len());
        for key in &keys {
            match client.pick(key.as_bytes()) {
                Some(picked) => println!("  {key} -> {}", picked.endpoint()),
                None => println!("  {key} -> nobody"),
            }
        }
        client.changed().await?;
    }
}
