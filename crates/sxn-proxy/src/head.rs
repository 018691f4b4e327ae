//! Keeps a copy of each request's head as it was sent.
//!
//! hyper drops the `Content-Length` of a request that is also chunked, and so forwards it safely.
//! Only the copy shows that the request was ambiguous.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use memchr::memmem;
use tokio::io::{AsyncRead, ReadBuf};

const HEAD_BYTES: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Head(Arc<Mutex<Vec<u8>>>);

impl Head {
    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the program sends from now on is its next request.
    pub fn clear(&self) {
        self.bytes().clear();
    }

    pub fn has_length(&self, method: &str) -> bool {
        let bytes = self.bytes();
        let head = &bytes[..memmem::find(&bytes, b"\r\n\r\n").unwrap_or(bytes.len())];
        head.starts_with(method.as_bytes())
            && memmem::find(&head.to_ascii_lowercase(), b"\ncontent-length:").is_some()
    }
}

pub struct Copying<R> {
    pub reader: R,
    pub head: Head,
}

impl<R: AsyncRead + Unpin> AsyncRead for Copying<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(context, buffer))?;
        let new = &buffer.filled()[before..];
        let mut bytes = self.head.bytes();
        let room = HEAD_BYTES - bytes.len();
        bytes.extend_from_slice(&new[..new.len().min(room)]);
        Poll::Ready(Ok(()))
    }
}
