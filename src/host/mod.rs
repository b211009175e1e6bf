//! Everything that touches the kernel or runs a tool.
#![allow(unsafe_code, reason = "some ioctls and syscalls have no safe wrapper")]

pub mod block_device;
pub mod container;
pub mod descriptors;
pub mod device_mapper;
pub mod discards;
pub mod drbd;
mod error;
pub mod files;
pub mod filesystem;
mod guardian;
pub mod image;
mod ioctl;
pub mod lock;
pub mod loop_device;
pub mod luks;
pub mod lvm;
pub mod machine;
pub mod memory;
pub mod mount;
mod namespace;
pub mod net;
mod network;
pub mod nfs;
mod owner;
pub mod privileges;
mod progress;
pub mod quota;
pub mod signals;
pub mod space;
mod tool;
pub mod tree;
mod watchdog;
pub mod xattr;
pub mod zeros;

use std::time::{Duration, Instant};

pub use block_device::BlockDevice;
use block_device::read_at;
use error::checked;
pub use error::{Context, Error, Result, is_lost_server};
use files::path_through;
pub use guardian::Guardian;
pub use namespace::{Namespace, View};
pub use network::Network;
pub use owner::Owner;
pub use progress::Progress;
use tool::Tool;
pub use watchdog::Watchdog;

/// Polls `done`, and returns whether it became true within `timeout`.
pub fn wait_until(timeout: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_micros(500);
    while !done()? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    Ok(true)
}

/// Waits for work that the kernel finishes just after a call returns, such as freeing a device.
pub fn wait_briefly(done: impl FnMut() -> Result<bool>) -> Result<bool> {
    wait_until(Duration::from_secs(2), done)
}

/// For work that changes its thread's namespaces, which no other work must inherit.
fn on_new_thread<T: Send, E: From<Error> + Send>(
    work: impl FnOnce() -> std::result::Result<T, E> + Send,
) -> std::result::Result<T, E> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work).doing(|| "start a thread".into())?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Random hexadecimal digits, for a name that nothing else has.
pub fn random_name() -> Result<String> {
    random_bytes::<8>().map(hex::encode)
}

/// The kernel fills up to 256 bytes in one call.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).doing(|| "get random bytes".into())?;
    Ok(bytes)
}
