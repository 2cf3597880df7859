//! Fitness functions of the genetic algorithm workload, and the granularity of their evaluation.

use std::f64::consts::TAU;
use std::fmt;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::util::suggest;

/// A function to minimize, in OpenCL C.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FitnessFunction {
    /// File name shown in compiler diagnostics.
    pub file: String,
    pub source: String,
    /// Minimum and maximum gene value.
    pub range: [f64; 2],
}

type HostFunction = fn(&[f64]) -> f64;

/// Name, OpenCL source, maximum absolute gene value, and host implementation.
const BUILTIN_FUNCTIONS: [(&str, &str, f64, HostFunction); 2] = [
    (
        "rastrigin",
        include_str!("../../../suites/functions/rastrigin.cl"),
        5.12,
        rastrigin,
    ),
    (
        "rosenbrock",
        include_str!("../../../suites/functions/rosenbrock.cl"),
        2.048,
        rosenbrock,
    ),
];

fn rastrigin(genes: &[f64]) -> f64 {
    let term = |x: &f64| 10.0 + x * x - 10.0 * (TAU * x).cos();
    genes.iter().map(term).sum()
}

fn rosenbrock(genes: &[f64]) -> f64 {
    let term = |x: &[f64]| 100.0 * (x[1] - x[0] * x[0]).powi(2) + (1.0 - x[0]).powi(2);
    genes.windows(2).map(term).sum()
}

impl FitnessFunction {
    pub fn builtin_names() -> [&'static str; 2] {
        BUILTIN_FUNCTIONS.map(|builtin| builtin.0)
    }

    pub fn load_builtin(name: &str) -> Result<Self> {
        let (name, source, max_gene, _) = (BUILTIN_FUNCTIONS.into_iter())
            .find(|builtin| builtin.0.eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                suggest::make_unknown_name_error("function", name, Self::builtin_names())
            })?;
        Ok(Self {
            file: format!("{name}.cl"),
            source: source.to_owned(),
            range: [-max_gene, max_gene],
        })
    }

    /// Returns the Rust implementation if `source` is that of a built-in function.
    pub fn find_host_implementation(&self) -> Option<HostFunction> {
        let builtin = BUILTIN_FUNCTIONS
            .iter()
            .find(|builtin| builtin.1 == self.source);
        builtin.map(|builtin| builtin.3)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Granularity {
    /// Work-items per individual: 1, or the work-group size.
    pub work_item_count: usize,
    /// Individuals per transfer and kernel launch.
    pub batch_size: usize,
    /// Devices per rank.
    pub device_count: usize,
}

impl Granularity {
    /// One work-item per individual, with the entire population in one batch on one device.
    pub fn single_batch(population_size: usize) -> Self {
        Self {
            work_item_count: 1,
            batch_size: population_size,
            device_count: 1,
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let (unit, batch, devices) = text.split(':').collect_tuple()?;
            let parse_count = |part: &str, key: &str| {
                let count = part.strip_prefix(key)?.parse::<usize>().ok();
                count.filter(|&count| count > 0)
            };
            Some(Self {
                work_item_count: parse_count(unit, "group=").or((unit == "item").then_some(1))?,
                batch_size: parse_count(batch, "batch=")?,
                device_count: parse_count(devices, "devices=")?,
            })
        };
        parse().with_context(|| format!("`{text}` is not a granularity"))
    }
}

impl fmt::Display for Granularity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.work_item_count {
            1 => write!(f, "item")?,
            size => write!(f, "group={size}")?,
        }
        write!(
            f,
            ":batch={}:devices={}",
            self.batch_size, self.device_count
        )
    }
}
