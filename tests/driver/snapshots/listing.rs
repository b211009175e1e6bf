//! Finding snapshots.

use crate::harness::proto::*;
use crate::harness::*;

#[test]
fn snapshots_are_found_by_id_by_source_and_by_page() -> Result<()> {
    sandbox(|sandbox| {
        let driver = sandbox.driver().start()?;
        let (a, b) = (driver.create("a", Kind::Directory)?, driver.create("b", Kind::Directory)?);
        let of_a = driver.snapshot("of-a", &a)?;
        for name in ["first", "second", "third"] {
            driver.snapshot(name, &b)?;
        }
        driver.snapshot("of-a", &b).assert_fails(Code::AlreadyExists, "of-a");
        let list = |snapshot_id: &str, source: &str, max_entries, token: &str| -> Result<(Vec<Snapshot>, String)> {
            let page = driver.call(ListSnapshotsRequest {
                snapshot_id: snapshot_id.into(),
                source_volume_id: source.into(),
                max_entries,
                starting_token: token.into(),
                ..Default::default()
            })?;
            Ok((page.entries.into_iter().filter_map(|entry| entry.snapshot).collect(), page.next_token))
        };

        assert_eq!(list("", &a.id, 0, "")?.0, std::slice::from_ref(&of_a));
        assert_eq!(list(&of_a.snapshot_id, "", 0, "")?.0, std::slice::from_ref(&of_a));
        assert_eq!(list(&of_a.snapshot_id, &b.id, 0, "")?.0, []);
        let (first, token) = list("", &b.id, 2, "")?;
        let (second, end) = list("", &b.id, 2, &token)?;
        assert_eq!((first.len(), second.len(), end.as_str()), (2, 1, ""));
        assert_eq!([first, second].concat(), list("", &b.id, 0, "")?.0);

        let get = GetSnapshotRequest { snapshot_id: of_a.snapshot_id.clone(), ..Default::default() };
        assert_eq!(driver.call(get.clone())?.snapshot.as_ref(), Some(&of_a));
        driver.delete_snapshot(&of_a)?;
        driver.delete_snapshot(&of_a)?;
        driver.call(get).assert_fails(Code::NotFound, &of_a.snapshot_id);
        Ok(())
    })
}
