//! `colltune manuals`: writes the man pages and shell completions, for `make install`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::util::files::write_atomically;

#[derive(clap::Args)]
pub struct ManualsArgs {
    /// The `share` directory of an installation
    share: PathBuf,
}

pub fn run(args: ManualsArgs) -> Result<()> {
    let man_directory = args.share.join("man/man1");
    fs::create_dir_all(&man_directory)
        .and_then(|()| clap_mangen::generate_to(super::Command::command(), &man_directory))
        .with_context(|| format!("cannot write {}", man_directory.display()))?;
    for (shell, path) in [
        (Shell::Bash, "bash-completion/completions/colltune"),
        (Shell::Zsh, "zsh/site-functions/_colltune"),
        (Shell::Fish, "fish/vendor_completions.d/colltune.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(
            shell,
            &mut super::Command::command(),
            "colltune",
            &mut script,
        );
        write_atomically(&args.share.join(path), script)?;
    }
    Ok(())
}
