//! End-to-end tests of the colltune commands, in one binary to save link time.

#![cfg(feature = "cli")]

pub mod support;

mod algorithms;
mod arrivals;
mod campaign;
mod command_reference;
mod doc_examples;
mod export;
mod fit;
mod import;
mod launch;
mod layers;
mod measure;
mod outputs;
mod regressions;
mod report;
mod runtime;
mod runtime_errors;
mod schedulers;
mod search;
mod setup;
mod simulator;
mod stored_files;
mod synthesis;
mod workloads;
