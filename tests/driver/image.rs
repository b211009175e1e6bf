//! The container image that `scripts/image` writes, and the checks that come before a release.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/image");
const OTHER_ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "amd64" } else { "ARM64" };

/// An image, unpacked.
struct Image {
    root: PathBuf,
    manifest: Value,
    config: Value,
}

impl Image {
    fn with_binary(sandbox: &Sandbox, binary: &str) -> Result<Self> {
        let (archive, root) = (sandbox.path("image.tar"), sandbox.folder("root")?);
        cmd!(SCRIPT, "--binary", binary, "--output", archive)?;

        cmd!("tar", "-xf", archive, "-C", sandbox.root())?;
        let read = |name: &str| -> Result<Value> { Ok(fs::read_to_string(sandbox.path(name))?.parse()?) };
        let manifest = read("manifest.json")?[0].take();
        let config = read(manifest["Config"].as_str().context("no config")?)?;
        let layer = sandbox.path(manifest["Layers"][0].as_str().context("no layer")?);
        assert_eq!(config["rootfs"]["diff_ids"], json!([format!("sha256:{}", &cmd!("sha256sum", layer)?[..64])]));

        cmd!("tar", "-xf", layer, "-C", root)?;
        cmd!("mount", "-t", "proc", "proc", root.join("proc"))?;
        for name in ["null", "random", "urandom"] {
            File::create(root.join("dev").join(name))?;
            cmd!("mount", "--bind", format!("/dev/{name}"), root.join("dev").join(name))?;
        }
        Ok(Self { root, manifest, config })
    }

    fn run_as(&self, user: u32, line: &str) -> Result<String> {
        let identity = [&format!("--userspec={user}:{user}"), "--groups="];
        run(Command::new("chroot").args(identity).arg(&self.root).args(line.split(' ')))
    }
}

#[test]
fn an_unprivileged_user_can_run_stowage_and_every_tool_in_the_image() -> Result<()> {
    sandbox(|sandbox| {
        let image = Image::with_binary(sandbox, STOWAGE)?;
        let (root, inside) = (&image.root, |line: &str| image.run_as(65532, line));

        assert_eq!(image.manifest["RepoTags"], json!([concat!("stowage:", env!("CARGO_PKG_VERSION"))]));
        let entrypoint = image.config["config"]["Entrypoint"][0].as_str().context("no entrypoint")?;
        assert_eq!(inside(&format!("{entrypoint} --version"))?, concat!("stowage ", env!("CARGO_PKG_VERSION")));
        for link in ["linstor-csi", "linstor-wait-until"] {
            assert_eq!(root.join(link).canonicalize()?, root.join("usr/bin/stowage").canonicalize()?);
        }
        for filesystem in ["ext4", "xfs", "btrfs"] {
            inside(&format!("touch /tmp/{filesystem}"))?;
            cmd!("truncate", "--size=300M", root.join("tmp").join(filesystem))?;
            inside(&format!("mkfs.{filesystem} -q /tmp/{filesystem}"))?;
        }
        for line in [
            "e2fsck -f -p /tmp/ext4",
            "resize2fs /tmp/ext4 400M",
            "btrfstune -m /tmp/btrfs",
            "drbdsetup help secondary",
        ] {
            inside(line)?;
        }
        for package in ["stowage", "e2fsprogs", "xfsprogs", "btrfs-progs", "libc6"] {
            assert!(root.join("usr/share/doc").join(package).join("copyright").is_file(), "{package} has no licence");
        }
        Ok(())
    })
}

/// Busybox stands in for a release, which is static and so brings no library that a tool could come to depend on.
#[test]
fn cryptsetup_derives_a_luks2_key_in_the_image_of_a_static_binary() -> Result<()> {
    sandbox(|sandbox| {
        let image = Image::with_binary(sandbox, "/bin/busybox")?;
        File::create(image.root.join("tmp/disk"))?.set_len(32 << 20)?;
        fs::write(image.root.join("tmp/key"), "passphrase")?;

        let cheaply = "--pbkdf argon2id --pbkdf-memory 1024 --pbkdf-force-iterations 4 --pbkdf-parallel 2";
        image.run_as(0, &format!("cryptsetup luksFormat -q --type luks2 {cheaply} --key-file /tmp/key /tmp/disk"))?;
        image.run_as(0, "cryptsetup open --test-passphrase --key-file /tmp/key /tmp/disk").map(drop)
    })
}

#[test]
fn bad_arguments_to_the_image_script_are_refused_with_the_fix() {
    for (arguments, fix) in [
        (&["--tag", "stowage"][..], "a lower-case name and a tag"),
        (&["--binary=/nonexistent"], "give --binary a built stowage"),
        (&["--output"], "needs a value"),
        (&["--push"], "usage:"),
        (&["--architecture", "riscv64"], "amd64 or arm64"),
        (&["--architecture", OTHER_ARCHITECTURE, "--binary", STOWAGE], "name its --architecture"),
        (&["--notices", "/nonexistent"], "the output of scripts/notices"),
    ] {
        let refusal = run(Command::new(SCRIPT).args(arguments)).expect_err(fix).to_string();
        assert!(refusal.contains(fix), "{refusal}");
    }
}

#[test]
fn a_version_that_differs_from_the_crates_stops_a_release() -> Result<()> {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    let copy = tempfile::tempdir()?;
    let parts = ["Cargo.toml", "README.md", "deploy", "docs", "scripts"];
    run(Command::new("cp").current_dir(env!("CARGO_MANIFEST_DIR")).arg("-r").args(parts).arg(copy.path()))?;
    let check = |tag: &str| cmd!(copy.path().join("scripts/check-versions"), "--tag", tag);
    let tag = format!("v{VERSION}");
    check(&tag)?;

    assert!(check("v99.0.0").expect_err("a wrong tag").to_string().contains(&format!("tag {tag}")));
    for name in ["deploy/helm/stowage/Chart.yaml", "deploy/kubernetes/stowage.yaml", "docs/release.md"] {
        let path = copy.path().join(name);
        let text = fs::read_to_string(&path)?;
        fs::write(&path, text.replacen(VERSION, &format!("{VERSION}0"), 1))?;
        let refusal = check(&tag).expect_err(name).to_string();
        assert!(refusal.contains(name), "{refusal}");
        fs::write(&path, text)?;
    }
    Ok(())
}
