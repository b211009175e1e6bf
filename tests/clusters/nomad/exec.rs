//! Export and import through `nomad alloc exec`.

use std::fs;

use super::harness::*;

#[test]
fn an_export_arrives_whole_and_only_a_whole_one_is_imported() -> Result<()> {
    alongside(|scene| {
        let volume = scene.volume("data").with(&on_client("one")).create()?;
        let sum = Job::using(&volume).start()?.shell("head -c 20000000 /dev/urandom | tee /data/file | sha256sum")?;
        let (folder, id, name) = (tempfile::tempdir()?, volume.external_id()?, unique("imported"));
        let (exec, file) = (plugins::exec("stowage-local", "one")?, folder.path().join("data.tar"));
        let path = file.display();

        // The last reader is slower than Nomad, so that Docker's buffers are full when the export ends.
        let slowly = "| python3 -c 'import sys, time
while piece := sys.stdin.buffer.read(1 << 16): sys.stdout.buffer.write(piece); time.sleep(0.05)'";
        for reader in ["", "", "", "", "", slowly] {
            shell(&format!("{exec} volume export {id} {reader} >{path}"))?;
            let archive = fs::read(&file)?;
            let last_block = archive.rchunks(512).next().unwrap_or_default();
            ensure!(last_block.starts_with(b"stowage-sha256 "), "the archive ends after {} bytes", archive.len());
        }

        for cut in [512, 1536, 1 << 20] {
            let outcome = shell(&format!("head -c -{cut} {path} | {exec} volume import {name}"));
            ensure!(outcome.as_ref().is_err_and(|error| error.to_string().contains("cut short")), "{outcome:?}");
        }
        let report: Value = shell(&format!("{exec} volume import {name} --output json <{path}"))?.parse()?;
        let copy = scene.volume("copy").with(&format!("external_id = {}", report["id"])).with(&on_client("one"));
        ensure!(Job::using(&copy.submit("register")?).start()?.shell("sha256sum </data/file")? == sum);
        Ok(())
    })
}
