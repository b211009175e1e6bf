//! Every release restores the backups in `tests/fixtures/backups-format-1.tar.gz`. Never remake that file.

use super::*;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backups-format-1.tar.gz");

/// Beside the repository, the archive has `files.tar`, which GNU tar made of the volume `files`.
#[test]
fn a_repository_of_format_1_restores_whole() -> Result<()> {
    sandbox(|sandbox| {
        cmd!("tar", "--extract", "--file", ARCHIVE, "--directory", sandbox.root())?;
        let expected = sandbox.folder("expected")?;
        shell(&expected, "tar -xf ../files.tar --numeric-owner --xattrs --xattrs-include='*' --warning=no-timestamp")?;
        let driver = Repository::folder(sandbox)?.on(sandbox.driver()).start()?;

        typed(&driver, "node recover --all --yes").text()?;

        let mount = |name: &str, kind| {
            let shown = typed(&driver, &format!("volume show {name}")).json()?;
            assert_eq!((&shown["size_bytes"], &shown["type"]), (&(8 * MIB).into(), &Kind::store(kind).into()));
            anyhow::Ok(driver.mount(&volume_of(&shown, kind)?)?)
        };
        assert_eq!(describe(&mount("files", Kind::Directory)?)?, describe(&expected)?);
        let image = mount("image", Kind::Ext4)?;
        expect_payload(&image, "later")?;
        assert_eq!(cmd!("stat", "--format=%u %a", image)?, "1000 750");
        expect_payload(&mount("raw", Kind::Block)?, "raw")?;
        let oldest = typed(&driver, "backup list image").json()?["items"][0].take();
        expect_payload(&restored(&driver, "earlier", id_of(&oldest), Kind::Ext4)?, "earlier")
    })
}
