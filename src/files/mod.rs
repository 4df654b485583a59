//! From paths to rows and back: finding files, checking their descriptors, reading them as one data set, and
//! writing protected ones.

mod copy;
mod dataset;
mod descriptor;
mod locate;
mod memory;
mod open;
mod output;
mod sample;

pub use copy::{Copy, Progress, RowPlace, next_part, no_progress, protect_once, write_parts};
pub use dataset::{DataFile, Dataset};
pub use descriptor::{Descriptor, SealedDescriptor};
pub use locate::{Located, Partition, locate, partition_folder, shown};
pub use memory::MemoryRows;
pub use open::{Input, Opener, TextSettings};
pub use output::{Destination, Output, PendingFolder, Sealing, Written, write_to_stdout};
pub use sample::{check_blank, examine};
