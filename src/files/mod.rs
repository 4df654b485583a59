//! From paths to rows: finding files, checking their descriptors, and reading them as one data set.

mod dataset;
mod descriptor;
mod locate;
mod memory;
mod open;
mod sample;

pub use dataset::{DataFile, Dataset};
pub use descriptor::{Descriptor, SealedDescriptor};
pub use locate::{Located, Partition, locate, partition_folder, shown};
pub use memory::MemoryRows;
pub use open::{Input, Opener, TextSettings};
pub use sample::{check_blank, examine};
