//! `lodestone generate`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use super::{Cli, output};
use crate::config;

#[derive(Subcommand)]
pub enum What {
    /// Print the script that completes commands in a shell
    Completions { shell: Shell },
    /// Write a man page for each command into a folder
    Man { folder: PathBuf },
    /// Print the config's JSON Schema, for editors
    Schema,
}

pub fn run(what: &What) -> Result<()> {
    match what {
        What::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "lodestone", &mut script);
            output::print(String::from_utf8(script)?.trim_end())
        }
        What::Man { folder } => fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
            .with_context(|| format!("cannot write man pages into {}", folder.display())),
        What::Schema => output::print(config::SCHEMA.trim_end()),
    }
}
