//! The container image that `scripts/image` writes.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/image");

#[test]
fn an_unprivileged_user_can_run_stowage_and_every_tool_in_the_image() -> Result<()> {
    sandbox(|sandbox| {
        let (archive, root) = (sandbox.path("image.tar"), sandbox.folder("root")?);
        cmd!(SCRIPT, "--binary", STOWAGE, "--output", archive)?;

        cmd!("tar", "-xf", archive, "-C", sandbox.root())?;
        let read = |name: &str| -> Result<Value> { Ok(fs::read_to_string(sandbox.path(name))?.parse()?) };
        let manifest = read("manifest.json")?[0].take();
        assert_eq!(manifest["RepoTags"], json!([concat!("stowage:", env!("CARGO_PKG_VERSION"))]));
        let config = read(manifest["Config"].as_str().context("no config")?)?;
        let layer = sandbox.path(manifest["Layers"][0].as_str().context("no layer")?);
        assert_eq!(config["rootfs"]["diff_ids"], json!([format!("sha256:{}", &cmd!("sha256sum", layer)?[..64])]));

        cmd!("tar", "-xf", layer, "-C", root)?;
        cmd!("mount", "-t", "proc", "proc", root.join("proc"))?;
        for name in ["null", "urandom"] {
            File::create(root.join("dev").join(name))?;
            cmd!("mount", "--bind", format!("/dev/{name}"), root.join("dev").join(name))?;
        }
        let inside = |line: &str| {
            run(Command::new("chroot").args(["--userspec=65532:65532", "--groups="]).arg(&root).args(line.split(' ')))
        };
        let entrypoint = config["config"]["Entrypoint"][0].as_str().context("no entrypoint")?;
        assert_eq!(inside(&format!("{entrypoint} --version"))?, concat!("stowage ", env!("CARGO_PKG_VERSION")));
        for link in ["linstor-csi", "linstor-wait-until"] {
            assert_eq!(root.join(link).canonicalize()?, root.join("usr/bin/stowage").canonicalize()?);
        }
        for filesystem in ["ext4", "xfs", "btrfs"] {
            inside(&format!("touch /tmp/{filesystem}"))?;
            cmd!("truncate", "--size=300M", root.join("tmp").join(filesystem))?;
            inside(&format!("mkfs.{filesystem} -q /tmp/{filesystem}"))?;
        }
        for line in ["e2fsck -f -p /tmp/ext4", "resize2fs /tmp/ext4 400M", "btrfstune -m /tmp/btrfs"] {
            inside(line)?;
        }
        for package in ["stowage", "e2fsprogs", "xfsprogs", "btrfs-progs", "libc6"] {
            assert!(root.join("usr/share/doc").join(package).join("copyright").is_file(), "{package} has no licence");
        }
        Ok(())
    })
}

#[test]
fn bad_arguments_to_the_image_script_are_refused_with_the_fix() {
    for (arguments, fix) in [
        (&["--tag", "stowage"][..], "a lower-case name and a tag"),
        (&["--binary=/nonexistent"], "give --binary a built stowage"),
        (&["--output"], "needs a value"),
        (&["--push"], "usage:"),
    ] {
        let refusal = run(Command::new(SCRIPT).args(arguments)).expect_err(fix).to_string();
        assert!(refusal.contains(fix), "{refusal}");
    }
}
