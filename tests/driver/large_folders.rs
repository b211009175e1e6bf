//! Folders with very many files. The benchmark `large-folder` measures the memory that they take.

use std::fs;
use std::path::Path;

use proto::volume_capability::AccessType;

use crate::commands::transfer::{export, import, shell, volume_of};
use crate::commands::{Outcome, stowage};
use crate::harness::*;

/// Their names are 250 bytes long, so the driver lists them in several parts.
const FILES: usize = 20_000;

/// A large folder with folders and hard links among its files, and another large folder inside it.
fn fill(root: &Path) -> Result<()> {
    let name = |number: usize| format!("{number:0250}");
    let inner = root.join("inner");
    fs::create_dir(&inner)?;
    for number in 0..FILES {
        let path = root.join(name(number));
        if number % 100 == 0 {
            fs::create_dir(&path)?;
            fs::write(path.join("file"), number.to_string())?;
        } else {
            fs::write(&path, if number % 10 == 1 { number.to_string() } else { String::new() })?;
            fs::hard_link(&path, inner.join(name(FILES - number)))?;
        }
    }
    Ok(())
}

/// A digest of every entry's attributes and contents, and of which names share an inode.
fn summary(root: &Path) -> Result<String> {
    let script = r#"
        find . ! -type d -printf '%p %m %U:%G %n %T@ %s\n' -o -printf '%p %m %U:%G %T@\n' | sort | sha256sum
        grep -r '' . | sort | sha256sum
        find . -type f -printf '%p %i\n' | sort | awk '!($2 in first) { first[$2] = NR } { print first[$2] }' | sha256sum"#;
    shell(root, script)
}

fn large_volume(sandbox: &Sandbox, backend: &str) -> Result<(Driver, Volume)> {
    let disk = sandbox.disk("disk", "tmpfs", GIB)?;
    let driver = sandbox.driver().flags(["--backend", backend]).pool(disk.path()).start()?;
    let volume = driver.create("data", Kind::Directory)?;
    fill(&driver.content(&volume))?;
    Ok((driver, volume))
}

#[test]
fn a_large_folder_is_cloned_exported_and_imported_whole() -> Result<()> {
    sandbox(|sandbox| {
        let ((driver, volume), archive) = (large_volume(sandbox, "local")?, sandbox.path("data.tar"));
        let original = summary(&driver.content(&volume))?;

        let clone = driver.create_with(NewVolume::new("clone", Kind::Directory).cloning(&volume))?;
        let exported = export(&driver, "data", &archive).json()?;
        let imported = volume_of(&import(&driver, "imported", &archive).json()?, Kind::Directory)?;

        assert_eq!(summary(&driver.content(&clone))?, original);
        assert_eq!(exported["torn"], false);
        assert_eq!(shell(sandbox.root(), "tar -tf data.tar | sort | uniq -d")?, "");
        assert_eq!(summary(&driver.content(&imported))?, original);
        Ok(())
    })
}

#[test]
fn a_large_folder_is_measured_given_to_a_group_and_deleted_whole() -> Result<()> {
    sandbox(|sandbox| {
        // Only this backend applies the group itself.
        let (driver, mut volume) = large_volume(sandbox, "shared")?;
        let content = driver.content(&volume);

        let shown = stowage(&driver, ["volume", "show", "data"]).json()?;
        assert_eq!(shown["used_bytes"].to_string(), shell(&content, "du -sB1 . | cut -f1")?);

        if let Some(AccessType::Mount(mount)) = &mut volume.capability.access_type {
            mount.volume_mount_group = "2000".into();
        }
        assert_eq!(shell(&driver.mount(&volume)?, "find . ! -gid 2000 -o ! -perm -660 | wc -l")?, "0");

        driver.unmount(&volume)?;
        driver.delete(&volume)?;
        wait_until("the files are gone", || {
            Ok(rustix::fs::statvfs(driver.pool()).map(|it| it.f_files - it.f_ffree)? < 100)
        })
    })
}
