//! Servers that give root no extra rights.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::Value;

use super::site::{Share, Site, stowage, test_on};
use crate::harness::*;

/// The status of one of doctor's checks, and its message with its fix.
fn finding(node: &Driver, id: &str) -> Result<(String, String)> {
    let (_, printed) = stowage(node, &["doctor", "--output", "json"])?;
    let report: Value = serde_json::Deserializer::from_str(&printed).into_iter().next().context("no report")??;
    let found = report["items"].as_array().into_iter().flatten().find(|finding| finding["id"] == id);
    let found = found.with_context(|| format!("no {id} in {report}"))?;
    Ok((found["status"].as_str().unwrap_or_default().into(), format!("{} {}", found["message"], found["fix"])))
}

fn as_user(folder: &Path, script: &str) -> Result<String> {
    cmd!(
        "setpriv",
        "--reuid=999",
        "--regid=999",
        "--clear-groups",
        "sh",
        "-ec",
        format!(r#"cd "$1"; {script}"#),
        "sh",
        folder
    )
}

test_on!(an_owner_holds_or_is_refused_and_doctor_says_why: Nfs42, RootSquash, AllSquash, Smb);
fn an_owner_holds_or_is_refused_and_doctor_says_why(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;

    let created = a.create_with(NewVolume::new("data", Kind::Directory).parameter("uid", "999"));

    let (status, text) = finding(&a, "pool.owners")?;
    let (code, fix) = match site.share {
        Share::Nfs42 => {
            assert_eq!((b.mount(&created?)?.metadata()?.uid(), status.as_str()), (999, "ok"));
            return Ok(());
        }
        Share::Smb => (Code::InvalidArgument, "mount the share with"),
        _ => (Code::FailedPrecondition, "no_root_squash"),
    };
    created.assert_fails(code, fix);
    assert!(status == "warning" && text.contains(fix), "{status}: {text}");
    assert_eq!([a.pool_entries("volumes")?, a.pool_entries("tmp")?], [[""; 0]; 2]);
    Ok(())
}

test_on!(a_pod_s_group_is_applied_where_it_can_be_and_never_fails_the_mount: Nfs42, RootSquash);
fn a_pod_s_group_is_applied_where_it_can_be_and_never_fails_the_mount(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let (mut volume, _) = a.mounted("data", Kind::Directory)?;
    a.unmount(&volume)?;
    if let Some(proto::volume_capability::AccessType::Mount(mount)) = &mut volume.capability.access_type {
        mount.volume_mount_group = "999".into();
    }

    let target = b.mount(&volume)?;

    assert_eq!(as_user(&target, "echo more >>payload; touch new").is_ok(), site.share == Share::Nfs42);
    Ok(())
}

test_on!(an_image_takes_any_owner_though_root_is_squashed: RootSquash);
fn an_image_takes_any_owner_though_root_is_squashed(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let volume = a.create_with(NewVolume::new("data", Kind::Ext4).parameter("uid", "999"))?;

    as_user(&b.mount(&volume)?, "mkdir -m 700 private; echo kept >private/file")?;

    b.snapshot("copy", &volume)?;
    b.unmount(&volume)?;
    assert_eq!(as_user(&a.mount(&volume)?, "cat private/file")?, "kept");
    a.unmount(&volume)?;
    Ok(b.delete(&volume)?)
}

test_on!(an_export_that_root_cannot_write_is_reported_with_the_fix: RootSquash);
fn an_export_that_root_cannot_write_is_reported_with_the_fix(site: &Site) -> Result<()> {
    let [a, _b] = site.start()?;

    cmd!("chown", "-R", "0:0", site.server.export)?;
    cmd!("chmod", "-R", "u=rwX,go=rX", site.server.export)?;

    a.create("data", Kind::Directory).assert_fails(Code::FailedPrecondition, "no_root_squash");
    let (status, text) = finding(&a, "pool.writable")?;
    assert!(status == "failure" && text.contains("no_root_squash"), "{status}: {text}");
    Ok(())
}

test_on!(whatever_a_workload_makes_a_delete_removes: RootSquash, AllSquash, Smb);
fn whatever_a_workload_makes_a_delete_removes(site: &Site) -> Result<()> {
    let [a, b] = site.start()?;
    let new = NewVolume::new("data", Kind::Directory);
    let volume = a.create_with(if site.share == Share::Smb { new } else { new.parameter("mode", "0777") })?;
    let target = a.mount(&volume)?;
    let script = "mkdir -p read/only shut/in; touch read/only/file shut/in/file
        chmod 444 read/only/file; chmod 555 read/only read; chmod 0 shut/in/file shut/in shut";
    cmd!("sh", "-ec", format!(r#"mkdir "$1/root"; cd "$1/root"; {script}"#), "sh", target)?;
    if site.share != Share::Smb {
        as_user(&target, script)?;
        b.snapshot("copy", &volume).assert_fails(Code::FailedPrecondition, "no_root_squash");
    }
    a.unmount(&volume)?;

    b.delete(&volume)?;

    for folder in ["volumes", "tmp"] {
        wait_until(&format!("{folder} is empty"), || is_bare(&site.server.export.join(folder)))?;
    }
    Ok(())
}
