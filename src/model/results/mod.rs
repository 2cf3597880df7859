//! Result rows, and the reader and writer of `results.csv`.

mod call;
mod columns;
mod csv_reader;
mod formula;
mod number;
mod reader;
mod row;
mod subject;
mod writer;

pub use call::CallColumns;
pub use csv_reader::CsvReader;
pub use formula::escape_formula;
pub use reader::{ResultsReader, read, read_complete_rows};
pub use row::{BALANCED, Cell, GPU_ONLY_ENERGY_NOTE, HOST_MEMORY, Row, Status, Task};
pub use subject::Subject;
pub use writer::{ResultsWriter, write};
