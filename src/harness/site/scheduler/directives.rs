//! Parses scheduler options from a job script's directives or a site file's `options`.

/// Option names without their dashes, each with its value, which is empty for a flag.
#[derive(Debug, Default)]
pub struct Directives(Vec<(String, String)>);

impl Directives {
    /// Parses lines such as `--mem=4G`, `--mem 4G`, `-q debug` and `-Msecond`.
    pub fn parse<'a>(lines: impl IntoIterator<Item = &'a str>) -> Self {
        let tokens = lines.into_iter().filter_map(shlex::split).flatten();
        let mut tokens = tokens.peekable();
        let mut options = Vec::new();
        while let Some(token) = tokens.next() {
            let option = match token.strip_prefix("--") {
                Some(long) => Some(long.split_once('=').unwrap_or((long, ""))),
                None => (token.strip_prefix('-')).and_then(|short| short.split_at_checked(1)),
            };
            if let Some((name, value)) = option {
                let next_token = tokens.next_if(|next| value.is_empty() && !next.starts_with('-'));
                options.push((name.into(), next_token.unwrap_or_else(|| value.into())));
            }
        }
        Self(options)
    }

    /// Parses the `#SBATCH` lines that precede the first command, as `sbatch` does.
    pub fn parse_slurm_script(script: &str) -> Self {
        let header = (script.lines())
            .take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
        Self::parse(header.filter_map(|line| line.strip_prefix("#SBATCH")))
    }

    /// Returns every value of the option whose aliases are `names`, in order.
    pub fn get_all(&self, names: &[&str]) -> Vec<&str> {
        let matching = (self.0.iter()).filter(|(name, _)| names.contains(&name.as_str()));
        matching.map(|(_, value)| value.as_str()).collect()
    }

    /// Returns the option's last value, which overrides earlier ones.
    pub fn get(&self, names: &[&str]) -> Option<&str> {
        self.get_all(names).pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_slurm_script_accepts_every_option_syntax() {
        for line in [
            "--clusters=b",
            "--clusters b",
            "-M b",
            "-Mb",
            "-M a --exclusive --clusters='b' # -M c",
        ] {
            let script = format!("#!/bin/sh\n\n#SBATCH {line}\ntrue\n#SBATCH -M late");
            let directives = Directives::parse_slurm_script(&script);
            assert_eq!(directives.get(&["clusters", "M"]), Some("b"), "{line}");
        }
    }
}
