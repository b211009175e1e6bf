//! A repository that someone with its password has written by hand.

use aes256ctr_poly1305aes::Aes256CtrPoly1305Aes;
use aes256ctr_poly1305aes::aead::Aead;
use serde_json::json;

use super::*;

struct Forge<'a>(&'a Repository);

impl Forge<'_> {
    fn seal(plain: &[u8]) -> Result<Vec<u8>> {
        let nonce: [u8; 16] = std::array::from_fn(|_| fastrand::u8(..));
        let sealed = Aes256CtrPoly1305Aes::new(&Repository::CHEAP_KEY.into()).encrypt(&nonce.into(), plain);
        Ok([&nonce[..], &sealed.ok().context("cannot encrypt")?].concat())
    }

    /// Returns the file's name.
    fn put(&self, folder: &str, plain: &[u8]) -> Result<String> {
        let sealed = Self::seal(plain)?;
        let name = digest(&sealed);
        let folder = self.0.path().join(folder).join(if folder == "data" { &name[..2] } else { "" });
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(&name), sealed))?;
        Ok(name)
    }

    /// Its pack has no header, which a restore does not read.
    fn blob(&self, kind: &str, plain: &[u8]) -> Result<String> {
        let blob = json!({ "id": digest(plain), "type": kind, "offset": 0, "length": plain.len() + 32 });
        let index = json!({ "packs": [{ "id": self.put("data", plain)?, "blobs": [blob] }] });
        self.put("index", index.to_string().as_bytes()).map(|_| digest(plain))
    }

    fn file(&self, name: &str) -> Result<Value> {
        Ok(json!({ "name": name, "type": "file", "mode": 0o644, "content": [self.blob("data", b"{}")?] }))
    }

    fn folder(&self, name: &str, nodes: &[Value]) -> Result<Value> {
        let listing = self.blob("tree", json!({ "nodes": nodes }).to_string().as_bytes())?;
        Ok(json!({ "name": name, "type": "dir", "mode": 0o755, "subtree": listing }))
    }
}

fn digest(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

#[test]
fn a_backup_from_a_clock_that_was_ahead_is_not_the_latest() -> Result<()> {
    sandbox(|sandbox| {
        let (driver, repository) = start(sandbox)?;
        let (volume, target) = driver.mounted("data", Kind::Directory)?;
        write_payload(&target, "stale")?;
        let genuine = run(repository.restic().args(["cat", "snapshot", &back_up(&driver, "data")?]))?;
        let mut postdated: Value = serde_json::from_str(&genuine)?;
        postdated["time"] = "2999-01-01T00:00:00Z".into();
        Forge(&repository).put("snapshots", postdated.to_string().as_bytes())?;
        write_payload(&target, "fresh")?;
        back_up(&driver, "data")?;
        driver.unmount(&volume).and_then(|()| driver.delete(&volume))?;

        typed(&driver, "node recover --all --yes").text()?;

        expect_payload(&driver.mount(&volume)?, "fresh")?;
        assert_eq!(typed(&driver, "backup get data payload").text()?.get(..5), Some("fresh"));
        Ok(())
    })
}

#[test]
fn a_restore_writes_nothing_outside_its_volume() -> Result<()> {
    sandbox(|sandbox| {
        let ((driver, repository), outside) = (start(sandbox)?, sandbox.folder("outside")?);
        driver.create("data", Kind::Directory)?;
        let genuine = run(repository.restic().args(["cat", "snapshot", &back_up(&driver, "data")?]))?;
        let (forge, mut snapshot) = (Forge(&repository), serde_json::from_str::<Value>(&genuine)?);
        let mut restore = |name: &str, nodes: &[Value]| {
            let top = forge.folder("", &[forge.folder("data", nodes)?, forge.file("volume.json")?])?;
            snapshot["tree"] = top["subtree"].clone();
            let id = forge.put("snapshots", snapshot.to_string().as_bytes())?;
            anyhow::Ok(typed(&driver, &format!("volume create {name} --from-backup {id}")).output()?.status.success())
        };
        let link = |target: &Path| json!({ "name": "link", "type": "symlink", "linktarget": target });
        let planted = [forge.file("planted")?];

        assert!(restore("harmless", &[forge.file("harmless")?, link(&outside)])?);
        assert!(!restore("up", &[forge.folder("..", &planted)?])?);
        assert!(!restore("slash", &[forge.file("../planted")?])?);
        assert!(!restore("escaped", &[forge.file(r"\x2e\x2e\x2fplanted")?])?);
        assert!(!restore("absolute", &[forge.file(&format!("{}/planted", outside.display()))?])?);
        // These may end either way.
        restore("through", &[link(&outside), forge.folder("link", &planted)?])?;
        restore("onto", &[link(&outside.join("planted")), forge.file("link")?])?;

        assert_eq!(shell(sandbox.root(), "find . -name planted ! -path './node-a/pool/volumes/*/data/*'")?, "");
        Ok(())
    })
}
