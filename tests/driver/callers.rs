//! Many callers at once, each on its own connection. `benches/performance` times the same.

use std::sync::Barrier;
use std::thread;

use crate::harness::*;

const CALLERS: usize = 64;

#[test]
fn sixty_four_callers_at_once_all_succeed_while_a_format_is_stuck() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let slow = driver.create("slow", Kind::Ext4)?;
        let mkfs = driver.hold_tool("mkfs.ext4")?;
        let stage = driver.spawn(driver.stage_request(&slow));
        mkfs.wait_until_held()?;
        let everyone = Barrier::new(CALLERS);
        let call = |number: usize| {
            let kind = if number.is_multiple_of(8) { Kind::Block } else { Kind::Directory };
            everyone.wait();
            Client::new(driver.socket(), driver.kubelet()).use_once(&format!("data-{number}"), kind)
        };

        thread::scope(|scope| {
            let callers: Vec<_> = (0..CALLERS).map(|number| scope.spawn(move || call(number))).collect();
            callers.into_iter().try_for_each(|caller| caller.join().expect("no panic"))
        })?;

        assert!(!stage.is_finished());
        mkfs.release()?;
        stage.wait()?;
        driver.unstage(&slow)?;
        assert_eq!(driver.list()?, [slow.id]);
        driver.expect_nothing_attached(sandbox)
    })
}
