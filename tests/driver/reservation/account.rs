//! A pool grants what it has, and says so beforehand.

use super::*;

test_each_pool!(volumes_are_refused_once_the_pool_is_spoken_for);
fn volumes_are_refused_once_the_pool_is_spoken_for(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let mut driver = driver_on(sandbox, disk).start()?;
    let new = |number: i64| NewVolume::by_default(&format!("data-{number}")).size(100 * MIB);
    let fitting = driver.capacity()? / (100 * MIB);
    assert!((3..=4).contains(&fitting), "{fitting}");
    let volumes = (0..fitting).map(|number| driver.create_with(new(number))).collect::<Reply<Vec<_>>>()?;
    driver.restart()?;

    let refusal = driver.create_with(new(fitting)).assert_fails(Code::ResourceExhausted, "100 MiB is needed");

    for words in ["can grant", "free", "of headroom", "ask for less", "--headroom", "preallocate=false"] {
        assert!(refusal.message().contains(words), "{refusal}");
    }
    driver.expand(&volumes[0], 200 * MIB).assert_fails(Code::ResourceExhausted, "can grant");
    assert_eq!(driver.image(&volumes[0]).metadata()?.len(), 100 << 20);
    assert_eq!(driver.create_with(new(0))?, volumes[0]);
    assert_eq!(driver.pool_entries("tmp")?, [""; 0]);

    driver.delete(&volumes[0])?;
    wait_until("the space is back", || {
        cmd!("sync", "--file-system", disk.path()).and_then(|_| Ok(driver.capacity()? >= 100 * MIB))
    })?;
    expect_reserved(&driver, &driver.create_with(new(fitting))?)
}

test_each_pool!(creates_at_once_get_all_that_fits_and_no_more);
fn creates_at_once_get_all_that_fits_and_no_more(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).flags(["--headroom=100MiB"]).start()?;

    let new = |number| NewVolume::by_default(&format!("data-{number}")).size(40 * MIB).request;
    let calls: Vec<_> = (0..40).map(|number| driver.spawn(new(number))).collect();

    let (granted, refused): (Vec<_>, Vec<_>) = calls.into_iter().map(Pending::wait).partition(Result::is_ok);
    for reply in refused {
        reply.assert_fails(Code::ResourceExhausted, "can grant");
    }
    let listed = driver.list()?;
    assert_eq!(listed.len(), granted.len());
    listed.iter().try_for_each(|id| expect_reserved(&driver, &Volume::with_id(id, Kind::Reserved)))?;
    let free = disk.free()?;
    assert!((99 * MIB..141 * MIB).contains(&free), "{} volumes left {free} bytes", listed.len());
    assert_eq!(driver.pool_entries("tmp")?, [""; 0]);
    Ok(())
}

test_each_pool!(the_capacity_is_what_can_be_granted);
fn the_capacity_is_what_can_be_granted(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;
    let first = driver.create_with(NewVolume::by_default("first").size(100 * MIB))?;
    write_bulk(&driver.mount(&first)?.join("bulk"), 30)?;
    driver.snapshot("copy", &first)?;
    cmd!("sync", "--file-system", disk.path())?;

    let capacity = driver.capacity()?;

    assert!(capacity > 200 * MIB, "{capacity}");
    let rest = NewVolume::by_default("rest");
    driver.create_with(rest.clone().size(capacity + 2 * MIB)).assert_fails(Code::ResourceExhausted, "can grant");
    expect_reserved(&driver, &driver.create_with(rest.size(capacity))?)?;
    assert!(driver.capacity()? < 2 * MIB);
    Ok(())
}

test_each_pool!(a_new_pool_grants_the_capacity_that_it_reports);
fn a_new_pool_grants_the_capacity_that_it_reports(sandbox: &Sandbox, disk: &Disk) -> Result<()> {
    let driver = driver_on(sandbox, disk).start()?;

    let volume = driver.create_with(NewVolume::by_default("all").size(driver.capacity()?))?;

    write_payload(&driver.mount(&volume)?, "all")?;
    expect_reserved(&driver, &volume)
}
