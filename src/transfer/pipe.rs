//! Connects blocking work to a caller's stream. An interruption breaks the pipe and waits for the work to clean up.

use std::io::{self, BufWriter, Cursor, Read, Write};
use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;

use crate::archive;
use crate::volume::{CancelToken, Result, TransferError};

/// This is well below gRPC's message limit. A transfer holds a few pieces at a time.
pub const PIECE_BYTES: usize = 256 << 10;

pub type Outlet = BufWriter<Pieces>;

pub struct Pieces(mpsc::Sender<Vec<u8>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(piece.to_vec()).map(|()| piece.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.0.is_closed() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }
}

/// Passes what `work` writes on to `out`, which must take each piece within `timeout`.
pub async fn produce<T, F: Future<Output = Result<T>>>(
    out: mpsc::Sender<Vec<u8>>,
    timeout: Duration,
    interruption: impl Future<Output = TransferError>,
    work: impl FnOnce(Outlet) -> F,
) -> Result<T> {
    let (sender, mut pieces) = mpsc::channel(1);
    let relay = async move {
        while let Some(piece) = pieces.recv().await {
            let sent = tokio::time::timeout(timeout, out.send(piece)).await;
            sent.map_err(|_| TransferError::Stalled(timeout))?.map_err(|_| TransferError::HungUp)?;
        }
        Ok(())
    };
    let relay = async {
        tokio::select! {
            relayed = relay => relayed,
            error = interruption => Err(error),
        }
    };
    let (relayed, outcome) = tokio::join!(relay, work(BufWriter::with_capacity(PIECE_BYTES, Pieces(sender))));
    relayed?;
    outcome
}

pub struct Inlet {
    input: Box<dyn Read + Send>,
    pub cancel: CancelToken,
}

impl Inlet {
    /// It stays as quick to cancel, though one piece may then stand for gigabytes.
    pub fn decompressed(self) -> io::Result<Self> {
        Ok(Self { input: archive::decompress(self.input)?, ..self })
    }
}

impl Read for Inlet {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = self.input.read(buffer);
        self.cancel.check().and(outcome)
    }
}

struct Arrivals {
    pieces: mpsc::Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Arrivals {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Some(piece) = self.pieces.blocking_recv() else { break };
            self.current = Cursor::new(piece);
        }
        self.current.read(buffer)
    }
}

/// Feeds `data` to `work`. If the work succeeds despite an interruption, the result is a success.
pub async fn consume<T, F: Future<Output = Result<T>>>(
    data: impl Stream<Item = Vec<u8>>,
    interruption: impl Future<Output = TransferError>,
    work: impl FnOnce(Inlet) -> F,
) -> Result<T> {
    let ((sender, pieces), cancel) = (mpsc::channel(1), CancelToken::default());
    let input = Box::new(Arrivals { pieces, current: Cursor::default() });
    let mut work = pin!(work(Inlet { input, cancel: cancel.clone() }));
    let feed = async move {
        let mut data = pin!(data);
        while let Some(piece) = data.next().await
            && sender.send(piece).await.is_ok()
        {}
        drop(sender);
        std::future::pending().await
    };
    // The work is cancelled before the feed is dropped, or it would see an ordinary end of its input.
    let interruption = async { (interruption.await, cancel.cancel()).0 };
    let error = tokio::select! {
        outcome = &mut work => return outcome,
        error = interruption => error,
        never = feed => never,
    };
    work.await.map_err(|outcome| error.explain(outcome))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Context;
    use crate::volume::uninterrupted;

    #[tokio::test]
    async fn a_reader_that_stalls_ends_the_work() {
        let (out, _unread) = mpsc::channel(1);
        let endless = |mut outlet: Outlet| {
            uninterrupted((), move || Ok(io::copy(&mut io::repeat(0), &mut outlet).doing(|| "write".into())?))
        };

        let outcome = produce(out, Duration::from_millis(10), std::future::pending(), endless).await;

        assert!(outcome.unwrap_err().to_string().starts_with("nothing has read the archive"));
    }
}
