//! Obtains measurements: suites, library backends, the worker, launchers, sites, campaigns and
//! importers.

pub mod backend;
pub mod campaign;
pub mod import;
pub mod launch;
pub mod measure;
pub mod site;
pub mod suite;
