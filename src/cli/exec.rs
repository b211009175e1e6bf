//! Gets a command's output through `nomad alloc exec`, whose Docker driver drops whatever is still on its way when
//! the process ends (hashicorp/nomad#27146). Nothing tells a process that its output has arrived, so it can only wait.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::host::container::Container;

const LEAST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// Several times what Docker buffers.
const WINDOW_BYTES: usize = 8 << 20;

fn output_may_be_dropped() -> bool {
    let stdout = io::stdout().as_fd().try_clone_to_owned().and_then(|out| File::from(out).metadata());
    let is_stream = stdout.is_ok_and(|found| !found.is_file());
    is_stream && std::process::id() != 1 && matches!(Container::around(false), Some(Container::Nomad { .. }))
}

/// Call this after the last output.
pub fn wait_for_reader() {
    if output_may_be_dropped() {
        std::thread::sleep(LEAST_WAIT);
    }
}

/// Standard output, timed so that a slow reader is waited for longer.
pub struct TimedOutput<W> {
    out: W,
    /// The length of each recent write, and how long it took.
    recent: VecDeque<(usize, Duration)>,
    recent_bytes: usize,
}

impl<W> TimedOutput<W> {
    pub fn new(out: W) -> Self {
        Self { out, recent: VecDeque::new(), recent_bytes: 0 }
    }

    /// Waits for as long as the reader took to accept the most recent writes.
    pub async fn wait_for_reader(self) {
        if output_may_be_dropped() {
            tokio::time::sleep(self.recent.iter().map(|(_, took)| took).sum::<Duration>().min(LONGEST_WAIT)).await;
        }
    }
}

impl<W: Write> Write for TimedOutput<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = Instant::now();
        let length = self.out.write(bytes)?;
        self.recent.push_back((length, start.elapsed()));
        self.recent_bytes += length;
        while let Some((oldest, _)) = self.recent.pop_front_if(|(oldest, _)| self.recent_bytes - *oldest > WINDOW_BYTES)
        {
            self.recent_bytes -= oldest;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
