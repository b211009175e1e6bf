//! From the last release's jobs and image to these, and back, with the commands of `docs/upgrade.md`.

use super::harness::plugins::{BACKENDS, IMAGE, LOCAL_POOL, SHARED_POOL};
use super::harness::*;
use crate::upgrades::{Journal, LAST_RELEASE, LAST_TAG, prepare};

struct Writer {
    volume: Volume,
    job: Job,
    allocation: Allocation,
    journal: Journal,
}

impl Writer {
    fn new(volume: Volume) -> Result<Self> {
        let volume = volume.create()?;
        let job = Job::using(&volume);
        let (allocation, mut journal) = (job.start()?, Journal::default());
        journal.resume(|script| allocation.shell(script))?;
        Ok(Self { volume, job, allocation, journal })
    }

    fn start(&mut self) -> Result<()> {
        self.allocation = self.job.start()?;
        self.journal.resume(|script| self.allocation.shell(script))
    }

    fn expect_writing(&mut self) -> Result<()> {
        self.journal.expect_growth(|script| self.allocation.shell(script)).context(self.volume.id.clone())
    }

    /// Returns once Nomad has let go of the volume, so that the next start mounts it afresh.
    fn stop(&mut self) -> Result<()> {
        self.expect_writing()?;
        self.job.stop()?;
        eventually(|| {
            ensure!(self.volume.status()?["WriteAllocs"].get(&self.allocation.id).is_none(), "it keeps its claim");
            Ok(())
        })
    }

    fn restart(&mut self) -> Result<()> {
        self.stop()?;
        self.start()
    }
}

/// Runs both jobs from a checkout, and waits until every plugin has the image.
fn run_jobs(checkout: &str, image: &str) -> Result<()> {
    shell(&format!(
        "cd {checkout}
         timeout 5m nomad job run -var image={image} deploy/nomad/local.nomad.hcl &
         timeout 5m nomad job run -var image={image} -var pool={SHARED_POOL} deploy/nomad/shared.nomad.hcl
         wait $!"
    ))?;
    for client in CLIENTS {
        let images = LAB.shell(client, "docker ps --filter name=^stowage- --format {{.Image}}")?;
        ensure!(images.lines().eq([image; BACKENDS.len()]), "{client} runs {images}");
    }
    plugins::await_healthy(CLIENTS.len())
}

#[test]
fn writers_outlast_an_upgrade_from_the_last_release_and_a_rollback() -> Result<()> {
    alone(|scene| {
        plugins::uninstall()?;
        prepare(&LAB, &CLIENTS, [LOCAL_POOL, SHARED_POOL])?;
        LAB.shell("one", &format!("mkdir {SHARED_POOL}; touch {SHARED_POOL}/start-afresh"))?;
        let (jobs, last_image) = (BACKENDS.map(|backend| format!("stowage-{backend}")), format!("stowage:{LAST_TAG}"));
        jobs.iter().try_for_each(|job| plugins::ensure_secret(job))?;
        run_jobs(LAST_RELEASE, &last_image)?;
        let mut steady = Writer::new(scene.volume("steady").of_kind("ext4"))?;
        let mut image = Writer::new(scene.volume("image").of_kind("ext4"))?;
        let mut plain = Writer::new(scene.volume("plain").of_kind("default"))?;
        let mut shared = Writer::new(scene.volume("shared").shared("single-node-writer"))?;

        jobs.iter().try_for_each(|job| plugins::apply_policy(job))?;
        run_jobs(".", IMAGE)?;

        steady.expect_writing()?;
        [&mut image, &mut plain, &mut shared].into_iter().try_for_each(Writer::restart)?;
        let mut new = Writer::new(scene.volume("new").of_kind("default"))?;
        assert!(new.volume.is_attached()?, "a volume with no type is no image");

        // The last release does not recognise an image that this one has mounted through device-mapper.
        [&mut image, &mut new].into_iter().try_for_each(Writer::stop)?;
        run_jobs(LAST_RELEASE, &last_image)?;

        [&mut image, &mut new].into_iter().try_for_each(Writer::start)?;
        [&mut steady, &mut plain, &mut shared].into_iter().try_for_each(Writer::restart)?;
        Writer::new(scene.volume("last").of_kind("default")).map(drop)
    })
}
