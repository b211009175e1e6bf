//! What reservations and copies leave free.

use super::*;

/// Starts the driver, and checks how much of the disk's free space it does not offer.
fn expect_headroom(settings: DriverBuilder, disk: &Disk, expected: i64) -> Result<Driver> {
    let driver = settings.start()?;
    // The first volume brings the pool's own small reserve with it.
    driver.create("first", Kind::Directory)?;
    let (capacity, free) = (driver.capacity()?, disk.free()?);
    ensure!((free - capacity - expected).abs() <= MIB, "{capacity} of {free} are offered, with {expected} to be kept");
    Ok(driver)
}

test_each_pool!(the_headroom_is_a_hundredth_unless_a_size_or_a_share_is_given);
fn the_headroom_is_a_hundredth_unless_a_size_or_a_share_is_given(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let (settings, total) = (driver_on(sandbox, disk), visible_size(disk.path())?);
    for (settings, expected) in [
        (settings.clone(), total / 100),
        (settings.clone().flags(["--headroom", "100MiB"]), 100 * MIB),
        (settings.clone().flags(["--headroom", "25%"]), total / 4),
        (settings.clone().flags(["--headroom", "0%"]), 0),
        (settings.clone().env("STOWAGE_HEADROOM", " 10 %\r\n"), total / 10),
    ] {
        expect_headroom(settings, disk, expected)?.kill()?;
    }
    Ok(())
}

#[test]
fn the_default_headroom_of_a_large_disk_is_1_gib() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "tmpfs", 1000 * GIB)?;
        expect_headroom(driver_on(sandbox, &disk), &disk, GIB).map(drop)
    })
}

test_each_pool!(a_fifth_is_left_for_a_kubelet_on_the_same_filesystem);
fn a_fifth_is_left_for_a_kubelet_on_the_same_filesystem(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let total = visible_size(disk.path())?;
    let with_kubelet = |folder: &str| -> Result<DriverBuilder> {
        sandbox.folder(format!("{folder}/pods"))?;
        let settings = driver_on(sandbox, disk).flags(["--kubernetes", "--mode=node"]);
        Ok(settings.env("STOWAGE_KUBELET_DIR", sandbox.path(folder)))
    };
    // A node pod serves no controller calls of its own, so they go through a peer.
    let (secret, address) = (sandbox.path("peer-secret"), sandbox.free_address().to_string());
    std::fs::write(&secret, "the secret that these two peers share")?;
    let peer = |settings: DriverBuilder| settings.env("STOWAGE_PEER_SECRET_FILE", &secret);
    let controller = peer(sandbox.node("controller")).flags(["--mode=controller", "--peers", &address]);

    for (node, expected) in [
        (with_kubelet("disk/kubelet")?, total / 5),
        (with_kubelet("disk/kubelet")?.flags(["--headroom=50MiB"]), 50 * MIB),
        (with_kubelet("elsewhere")?, total / 100),
    ] {
        let mut node = peer(node).flags(["--peer-listen", &address]).start()?;
        expect_headroom(controller.clone(), disk, expected)?.kill()?;
        node.kill()?;
    }
    Ok(())
}

test_each_pool!(reservations_and_copies_stay_out_of_the_headroom);
fn reservations_and_copies_stay_out_of_the_headroom(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).flags(["--headroom=200MiB"]).start()?;
    let source = driver.create_with(NewVolume::by_default("source"))?;
    write_bulk(&driver.mount(&source)?.join("bulk"), 20)?;
    driver.create_with(NewVolume::by_default("most").size(driver.capacity()? - 10 * MIB))?;

    for refused in [
        driver.create_with(NewVolume::by_default("new")).map(drop),
        driver.create_with(NewVolume::by_default("clone").cloning(&source)).map(drop),
        driver.snapshot("copy", &source).map(drop),
        driver.expand(&source, 64 * MIB).map(drop),
    ] {
        refused.assert_fails(Code::ResourceExhausted, "200 MiB of headroom");
    }

    assert!(disk.free()? >= 200 * MIB);
    // These reserve nothing.
    driver.use_once("directory", Kind::Directory)?;
    driver.use_once("sparse", Kind::Ext4)
}

#[test]
fn a_headroom_larger_than_the_disk_leaves_no_capacity() -> Result<()> {
    sandbox(|sandbox| {
        let disk = sandbox.disk("disk", "ext4", 128 * MIB)?;
        let driver = driver_on(sandbox, &disk).flags(["--headroom=5T"]).start()?;

        assert_eq!(driver.capacity()?, 0);
        driver.create_with(NewVolume::by_default("data")).assert_fails(Code::ResourceExhausted, "lower --headroom");
        Ok(())
    })
}

#[test]
fn a_headroom_that_is_no_size_and_no_share_stops_the_start() -> Result<()> {
    sandbox(|sandbox| {
        let values = ["lots", "5", "-1G", "-5%", "101%", "%", "10%%", "NaN%", "5G%", "99999999999999999999T"];
        for (index, value) in values.into_iter().enumerate() {
            let settings = sandbox.node(&format!("node-{index}")).flags([format!("--headroom={value}")]);

            let (status, said) = settings.run_to_exit().with_context(|| format!("{value} was taken"))?;

            assert!(status.code() == Some(2) && said.contains("--headroom"), "{value}: {status}: {said}");
        }
        Ok(())
    })
}
