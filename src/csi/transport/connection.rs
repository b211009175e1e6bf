//! One client's connection: who is at the other end, and its bytes on their way through the [`Rewriter`].

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use rustix::process::Pid;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

use super::authority::Rewriter;

/// Who is calling. Every request has one in its extensions.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    /// The process that connected, or `None` if it cannot be seen from this pid namespace.
    pub pid: Option<Pid>,
}

pub struct ClientStream {
    socket: BufReader<UnixStream>,
    rewriter: Rewriter,
    rewritten: BytesMut,
}

impl ClientStream {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), rewriter: Rewriter::new(), rewritten: BytesMut::new() }
    }
}

impl Connected for ClientStream {
    type ConnectInfo = Connection;

    fn connect_info(&self) -> Connection {
        let pid = self.socket.get_ref().peer_cred().ok().and_then(|credentials| credentials.pid());
        Connection { pid: pid.and_then(Pid::from_raw) }
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, rewriter, rewritten } = self.get_mut();
        while rewritten.is_empty() {
            let input = ready!(Pin::new(&mut *socket).poll_fill_buf(context))?;
            if input.is_empty() {
                break;
            }
            let used = rewriter.step(input, rewritten).map_err(|error| {
                tracing::warn!(%error, "closing a connection that does not speak valid HTTP/2");
                io::Error::new(io::ErrorKind::InvalidData, error)
            })?;
            Pin::new(&mut *socket).consume(used);
        }
        let count = rewritten.len().min(buffer.remaining());
        buffer.put_slice(&rewritten[..count]);
        rewritten.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
