//! Hands an open file to another process, over a socket that carries nothing else.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

use super::{Context, Result};

const SPACE: usize = rustix::cmsg_space!(ScmRights(1));

pub fn send(socket: impl AsFd, file: impl AsFd) -> Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); SPACE], [file.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let sent = retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL));
    sent.map(drop).doing(|| "hand over a file".into())
}

pub fn receive(socket: impl AsFd) -> Result<File> {
    let (mut space, action) = ([MaybeUninit::uninit(); SPACE], || "take over a file".to_owned());
    let mut control = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC))
        .doing(action)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.map(File::from).ok_or(Errno::BADF).doing(action)
}
