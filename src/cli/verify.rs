//! `colltune verify`: verifies algorithms by symbolic execution, or checks an export.

use std::io::{self, Write};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use itertools::Itertools;
use rayon::prelude::*;

use crate::collectives::algorithms::{Algorithm, AlgorithmVerifier, list_families};
use crate::collectives::collective::Collective;
use crate::util::text_table::{Left, TextTable};

/// Verification time and memory are at least quadratic in the rank count.
const MAX_RANKS: usize = 2048;

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// Verify only these collectives
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    collective: Vec<Collective>,
    /// Verify only these algorithms, such as `ring` or `torus2d:columns=4`
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    algorithm: Vec<String>,
    /// Rank counts to verify, as numbers or ranges
    #[arg(long, value_delimiter = ',', value_parser = parse_ranks, default_value = "1-33,511-513")]
    ranks: Vec<RangeInclusive<usize>>,
    #[command(flatten)]
    export: super::export::verify::VerifyExportArgs,
}

pub fn run(args: VerifyArgs) -> Result<()> {
    if let Some(directory) = &args.export.export {
        return super::export::verify::run(directory, &args.export);
    }
    let verifiers = make_verifiers(&args)?;
    let rank_counts: Vec<_> = args.ranks.into_iter().flatten().sorted().dedup().collect();
    let progress = ProgressBar::new(verifiers.len() as u64);
    let results: Vec<Result<usize>> = (verifiers.par_iter())
        .map(|verifier| {
            let cases: Vec<_> = rank_counts
                .par_iter()
                .map(|&count| verifier.run(count))
                .collect();
            progress.inc(1);
            cases.into_iter().sum()
        })
        .collect();
    progress.finish_and_clear();
    report_results(&verifiers, &results)
}

fn make_verifiers(args: &VerifyArgs) -> Result<Vec<AlgorithmVerifier>> {
    let collectives = (Collective::ALL.iter().copied())
        .filter(|collective| args.collective.is_empty() || args.collective.contains(collective));
    if args.algorithm.is_empty() {
        let families = collectives.flat_map(list_families);
        return Ok(families
            .map(|family| AlgorithmVerifier {
                algorithm: Algorithm::new(family),
                varies_parameters: true,
            })
            .collect());
    }
    let mut verifiers = Vec::new();
    for name in &args.algorithm {
        let algorithms = Algorithm::parse_for_any(collectives.clone(), name)?;
        let varies_parameters = !name.contains('=');
        verifiers.extend(algorithms.into_iter().map(|algorithm| AlgorithmVerifier {
            algorithm,
            varies_parameters,
        }));
    }
    Ok(verifiers)
}

fn report_results(verifiers: &[AlgorithmVerifier], results: &[Result<usize>]) -> Result<()> {
    let mut table = TextTable::new(&[("", Left); 3]);
    for (AlgorithmVerifier { algorithm, .. }, result) in verifiers.iter().zip(results) {
        let outcome = match result {
            Ok(0) => "not applicable".to_owned(),
            Ok(cases) => format!("ok, cases: {cases}"),
            Err(error) => format!("FAILED: {error:#}"),
        };
        table.add_row(&[&algorithm.collective(), algorithm, &outcome]);
    }
    let mut out = io::stdout().lock();
    let print_result = write!(out, "{table}");
    // Check for failures first, so that a broken pipe cannot hide them.
    let failure_count = results.iter().filter(|result| result.is_err()).count();
    ensure!(
        failure_count == 0,
        "{failure_count} of {} algorithms failed verification",
        verifiers.len()
    );
    print_result?;
    let cases = results.iter().flatten().filter(|&&cases| cases > 0);
    let (algorithm_count, case_count) = (cases.clone().count(), cases.sum::<usize>());
    ensure!(
        case_count > 0,
        "no selected algorithm is applicable to the rank counts in --ranks, so nothing was verified"
    );
    writeln!(
        out,
        "Algorithms verified: {algorithm_count}. Cases: {case_count}."
    )?;
    Ok(())
}

fn parse_ranks(text: &str) -> Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let parse_count = |text: &str| {
        (text.trim().parse().ok())
            .filter(|rank_count| (1..=MAX_RANKS).contains(rank_count))
            .with_context(|| {
                format!("expected rank counts from 1 to {MAX_RANKS}, such as `2-8,64`")
            })
    };
    let range = parse_count(first)?..=parse_count(last)?;
    ensure!(
        !range.is_empty(),
        "the start of range `{text}` exceeds its end"
    );
    Ok(range)
}
