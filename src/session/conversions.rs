use arrow::array::ArrayRef;

use super::Session;
use crate::Result;
use crate::audit::{Action, Recording};
use crate::sql::{Converter, Direction};

/// A run of values through one element, of any length, under one audit record.
pub struct Conversion {
    converter: Converter,
    recording: Recording,
}

pub struct Converted {
    pub values: ArrayRef,
    pub element: String,
    pub key_version: u32,
}

impl Session {
    /// Converts each column with the element beside it. Clear values are returned only once their record is on disk.
    /// `place` says where a column's error is.
    pub async fn convert(
        &self,
        direction: Direction,
        columns: &[(&str, ArrayRef)],
        place: impl Fn(usize, crate::Error) -> crate::Error,
    ) -> Result<Vec<Converted>> {
        let (recording, request) = self.begin(action(direction))?;
        let convert = async {
            let (caller, mut converted) = (request.caller().await?, Vec::with_capacity(columns.len()));
            let converters =
                columns.iter().map(|(element, _)| caller.converter(direction, element)).collect::<Result<Vec<_>>>()?;
            for (converter, (_, values)) in converters.iter().zip(columns) {
                let values = converter.convert(values).await.map_err(|error| place(converted.len(), error))?;
                converted.push(Converted {
                    values,
                    element: converter.element.name().into(),
                    key_version: converter.key_version(),
                });
            }
            Ok(converted)
        };
        match (direction, convert.await) {
            (Direction::Detokenize, Ok(values)) => recording.finish_durably(Ok(values)).await,
            (_, converted) => recording.finish(converted),
        }
    }

    pub async fn begin_conversion(&self, direction: Direction, element: &str) -> Result<Conversion> {
        let (recording, request) = self.begin(action(direction))?;
        let begin = async {
            let converter = request.caller().await?.converter(direction, element)?;
            if direction == Direction::Detokenize {
                request.activity.announce_reveal().await?;
            }
            Ok(converter)
        };
        match begin.await {
            Ok(converter) => Ok(Conversion { converter, recording }),
            Err(error) => recording.finish(Err(error)),
        }
    }
}

impl Conversion {
    /// It may block, and can be called from several threads.
    pub fn convert(&self, values: &ArrayRef) -> Result<ArrayRef> {
        self.converter.convert_blocking(values)
    }

    pub fn finish<T>(self, result: Result<T>) -> Result<T> {
        self.recording.finish(result)
    }
}

fn action(direction: Direction) -> Action {
    if direction == Direction::Tokenize { Action::Tokenize } else { Action::Detokenize }
}
