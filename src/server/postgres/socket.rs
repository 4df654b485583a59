//! Messages in and out, within limits of size and time.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use pgwire::messages::{
    DecodeContext, PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend, ProtocolVersion,
};
use pgwire::tokio::server::MaybeTls;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Failure, Handled};
use crate::server::BODY_BYTES;

const BUFFER_BYTES: usize = 64 << 10;

pub struct Socket {
    pub context: DecodeContext,
    pub output: BytesMut,
    stream: MaybeTls,
    input: BytesMut,
    stall_time: Duration,
}

impl Socket {
    pub fn new(stream: MaybeTls, input: BytesMut, stall_time: Duration) -> Self {
        let mut context = DecodeContext::new(ProtocolVersion::PROTOCOL3_0);
        context.awaiting_frontend_ssl = false;
        Self { context, output: BytesMut::new(), stream, input, stall_time }
    }

    /// It can be cancelled without losing input.
    pub async fn receive(&mut self) -> Handled<Frontend> {
        loop {
            let promised = self.input.get(1..5).and_then(|len| len.try_into().ok()).map_or(0, u32::from_be_bytes);
            if !self.context.awaiting_frontend_startup && promised as usize > BODY_BYTES {
                return Err(Failure::Fatal("54000", "a message is over 64 MiB".into()));
            }
            let malformed = |_| Failure::Fatal("08P01", "a message is malformed, too long, or not UTF-8".into());
            if let Some(message) = Frontend::decode(&mut self.input, &self.context).map_err(malformed)? {
                return Ok(message);
            }
            let patience = if self.input.is_empty() { Duration::MAX } else { self.stall_time };
            tokio::time::timeout(patience, self.fill()).await.map_err(io::Error::from)??;
        }
    }

    /// Ends only if the client goes away.
    pub async fn lost(&mut self) -> io::Error {
        while self.input.len() < BUFFER_BYTES {
            if let Err(error) = self.fill().await {
                return error;
            }
        }
        std::future::pending().await
    }

    pub fn send(&mut self, message: Backend) -> io::Result<()> {
        Ok(message.encode(&mut self.output)?)
    }

    pub async fn flush_if_full(&mut self) -> io::Result<()> {
        if self.output.len() >= BUFFER_BYTES { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        let write = async {
            self.stream.write_all_buf(&mut self.output).await?;
            self.stream.flush().await
        };
        tokio::time::timeout(self.stall_time, write).await?
    }

    /// Tells the client why, and ends the connection.
    pub async fn end(mut self, failure: Failure) -> io::Result<()> {
        let (code, message) = match failure {
            Failure::Refused(code, message) | Failure::Fatal(code, message) => (code, message),
            Failure::Lost(error) => return Err(error),
        };
        self.send(super::error_message("FATAL", code, &message))?;
        self.flush().await?;
        self.stream.shutdown().await?;
        // A client that is still sending would get a reset instead of the reason.
        tokio::time::timeout(Duration::from_secs(1), tokio::io::copy(&mut self.stream, &mut tokio::io::sink()))
            .await?
            .map(drop)
    }

    async fn fill(&mut self) -> io::Result<()> {
        self.input.reserve(4096);
        if self.stream.read_buf(&mut self.input).await? == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        }
    }
}
