//! Frames on a connection between two nodes.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::proto::Frame;
use super::proto::frame::Kind;
use crate::host::Progress;
use crate::volume::{Error, ErrorKind, Refusal, Result, Size};

/// The list of a volume's 10,000 snapshots fits.
const MAX_FRAME_BYTES: usize = 16 << 20;
/// Under a rate limit, a cancelled copy ends within this time.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// How far a copy that has fallen behind its rate may catch up in a burst.
const CREDIT: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("the connection between the two nodes broke off ({0}); check the network, and that both are running")]
struct Broken(io::Error);

pub trait Connection: Read + Write + Send {}

impl<T: Read + Write + Send> Connection for T {}

/// A wait for the other end lasts only while `progress` is not cancelled.
struct Pipe {
    socket: UnixStream,
    progress: Arc<Progress>,
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.socket.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.progress.advance(0)?,
                outcome => return outcome,
            }
        }
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Wire {
    connection: Box<dyn Connection>,
    /// Cancelling it must also end any wait for the connection.
    pub progress: Arc<Progress>,
    /// In bytes a second. It holds for the data that this side sends.
    pub rate: Option<Size>,
    /// The data that has crossed, not counting frames.
    pub data_bytes: u64,
    due: Instant,
}

impl Wire {
    pub fn new(connection: impl Connection + 'static, progress: Arc<Progress>) -> Self {
        Self { connection: Box::new(connection), progress, rate: None, data_bytes: 0, due: Instant::now() }
    }

    /// The two ends of a copy between the pools of one node.
    pub fn pair(sending: Arc<Progress>, receiving: Arc<Progress>) -> Result<(Self, Self)> {
        let end = |socket: UnixStream, progress: Arc<Progress>| {
            socket.set_read_timeout(Some(LONGEST_SLEEP))?;
            io::Result::Ok(Self::new(Pipe { socket, progress: progress.clone() }, progress))
        };
        let pair = UnixStream::pair().and_then(|(one, other)| Ok((end(one, sending)?, end(other, receiving)?)));
        pair.map_err(broken)
    }

    pub fn send_json(&mut self, value: &impl Serialize) -> Result<()> {
        self.send(Kind::Json(serde_json::to_vec(value)?))
    }

    pub fn receive_json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let Kind::Json(json) = self.receive()? else { return Err(out_of_step()) };
        Ok(serde_json::from_slice(&json)?)
    }

    /// Tells the other side why this one gives up, if it still listens.
    pub fn fail(&mut self, error: Error) {
        let _ = serde_json::to_vec(&Refusal::from(error)).map(|json| self.send(Kind::Failure(json)));
    }

    pub(super) fn send(&mut self, kind: Kind) -> Result<()> {
        let frame = Frame { kind: Some(kind) }.encode_to_vec();
        let length = u32::try_from(frame.len()).map_err(|_| out_of_step())?;
        self.write(&[&length.to_be_bytes(), &frame[..]].concat())
    }

    pub(super) fn receive(&mut self) -> Result<Kind> {
        let mut length = [0; 4];
        self.connection.read_exact(&mut length).map_err(broken)?;
        let length = Some(u32::from_be_bytes(length) as usize).filter(|length| *length <= MAX_FRAME_BYTES);
        let mut frame = vec![0; length.ok_or_else(out_of_step)?];
        self.connection.read_exact(&mut frame).map_err(broken)?;
        match Frame::decode(&frame[..]).ok().and_then(|frame| frame.kind).ok_or_else(out_of_step)? {
            Kind::Failure(json) => {
                let Refusal { kind, message } = serde_json::from_slice(&json)?;
                Err(Error::Backend { kind, cause: format!("the sending node says: {message}").into() })
            }
            other => Ok(other),
        }
    }

    pub(super) fn send_data(&mut self, data: &[u8]) -> Result<()> {
        if let Some(Size(rate)) = self.rate {
            let earliest = Instant::now().checked_sub(CREDIT).unwrap_or(self.due);
            self.due = self.due.max(earliest) + Duration::from_secs_f64(data.len() as f64 / rate.max(1) as f64);
            while let Some(rest) = self.due.checked_duration_since(Instant::now()) {
                std::thread::sleep(rest.min(LONGEST_SLEEP));
                self.advance(0)?;
            }
        }
        self.data_bytes += data.len() as u64;
        self.write(data)
    }

    pub(super) fn receive_data(&mut self, data: &mut [u8]) -> Result<()> {
        self.data_bytes += data.len() as u64;
        self.connection.read_exact(data).map_err(broken)
    }

    pub(super) fn advance(&self, bytes: u64) -> Result<()> {
        self.progress.advance(bytes).map_err(broken)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.connection.write_all(bytes).and_then(|()| self.connection.flush()).map_err(broken)
    }
}

fn broken(cause: io::Error) -> Error {
    Error::Backend { kind: ErrorKind::Unreachable, cause: Broken(cause).into() }
}

pub(super) fn out_of_step() -> Error {
    let cause = "the other node sent what this one cannot follow; run the same release on both".into();
    Error::Backend { kind: ErrorKind::Internal, cause }
}
