//! `lodestone withdraw` and `lodestone announce`.

use anyhow::Result;

use super::{Options, output, remote};
use crate::api::proto::{AnnounceRequest, WithdrawRequest};

pub async fn withdraw(options: &Options) -> Result<()> {
    let mut daemon = remote::connect(options).await?;
    output::changes(options, &remote::reply(daemon.withdraw(WithdrawRequest {}).await)?)
}

pub async fn announce(options: &Options) -> Result<()> {
    let mut daemon = remote::connect(options).await?;
    output::changes(options, &remote::reply(daemon.announce(AnnounceRequest {}).await)?)
}
