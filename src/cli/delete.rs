//! Deleting volumes or snapshots. Nothing is deleted unless every name is found and the question is answered.

use serde::Serialize;

use super::jobs::{self, Job};
use super::output::{Confirmation, printable};
use super::referenced::{self, Force};
use super::{Driver, is_not_found};
use crate::settings::Result;
use crate::volume::{JobInfo, JobKind, Referent};

pub trait Deletable: Serialize + Sized {
    const NOUN: &str;
    /// The kind of job that makes one.
    const MADE_BY: JobKind;
    const REFERENT: Referent;

    /// Fails if it cannot be deleted as things stand.
    async fn find(driver: &Driver, named: &str) -> Result<Self>;

    async fn delete(&self, driver: &Driver) -> Result<()>;

    fn id(&self) -> &str;

    fn name(&self) -> Option<&str>;

    fn label(&self) -> String;

    /// What the question says of it.
    fn loss(&self, may_be_referred_to: bool) -> String;
}

/// The names of the fields are those of `--output json`.
#[derive(Serialize)]
struct Deleted<T> {
    items: Vec<T>,
    /// The copies that were stopped before they had made anything.
    cancelled: Vec<JobInfo>,
    /// The jobs that are still freeing the items' space.
    jobs: Vec<JobInfo>,
}

/// Stops at the first failure. What was deleted until then is printed in any case.
pub async fn run<T: Deletable>(
    driver: &Driver,
    names: &[String],
    confirmation: &Confirmation,
    force: &Force,
) -> Result<()> {
    driver.controller()?;
    let (items, copies) = find_all::<T>(driver, names).await?;
    let title = |label: String| format!("{} {label}", T::NOUN);
    check_unreferenced(driver, &items, force).await?;
    let is_unchecked = !force.checks(driver);
    let finished = items.iter().map(|item| format!("{}: {}", title(item.label()), item.loss(is_unchecked)));
    let unfinished = copies.iter().map(|job| format!("{}: still being made, {job}", title(printable(&job.subject))));
    let losses: Vec<_> = finished.chain(unfinished).collect();
    confirmation.ask(&format!("This destroys for good:\n  {}\nDelete?", losses.join("\n  ")))?;

    let mut deleted = Deleted { items: Vec::new(), cancelled: Vec::new(), jobs: Vec::new() };
    let outcome = delete_all(driver, items, copies, force, &mut deleted).await;
    if !deleted.items.is_empty() {
        let is_ours = |job: &JobInfo| deleted.items.iter().any(|item| item.id() == job.subject);
        deleted.jobs =
            driver.jobs().await.into_iter().filter(|job| job.kind == JobKind::Delete && is_ours(job)).collect();
    }
    let cancelled = deleted.cancelled.iter().map(|job| format!("cancelled {}", title(printable(&job.subject))));
    let lines: Vec<_> =
        cancelled.chain(deleted.items.iter().map(|it| format!("deleted {}", title(it.label())))).collect();
    if !lines.is_empty() {
        driver.output.print(&deleted, |_| lines.join("\n"))?;
        jobs::mention(&deleted.jobs);
    }
    outcome
}

async fn check_unreferenced<T: Deletable>(driver: &Driver, items: &[T], force: &Force) -> Result<()> {
    let references = force.references(driver, T::REFERENT).await?;
    let check = |it: &T| referenced::check_none(&format!("{} {}", T::NOUN, it.label()), references.to(it.id()).first());
    items.iter().try_for_each(check)
}

/// Gives those that exist, and the jobs of those that are still being made.
async fn find_all<T: Deletable>(driver: &Driver, names: &[String]) -> Result<(Vec<T>, Vec<JobInfo>)> {
    let running = driver.jobs().await;
    let (mut items, mut copies) = (Vec::<T>::new(), Vec::<JobInfo>::new());
    for named in names {
        let job = running.iter().find(|job| job.kind == T::MADE_BY && job.subject == *named);
        match job {
            Some(job) if find_exactly::<T>(driver, named).await?.is_none() => {
                copies.retain(|other| other.subject != job.subject);
                copies.push(job.clone());
            }
            _ => {
                let item = T::find(driver, named).await?;
                if items.iter().all(|other| other.id() != item.id()) {
                    items.push(item);
                }
            }
        }
    }
    Ok((items, copies))
}

/// A lookup also takes a claim's name, or a name in another case, and neither is what a job makes.
async fn find_exactly<T: Deletable>(driver: &Driver, name: &str) -> Result<Option<T>> {
    match T::find(driver, name).await {
        Err(error) if is_not_found(&*error) => Ok(None),
        found => Ok(Some(found?).filter(|item| item.name() == Some(name))),
    }
}

/// Copies go first, since their sources cannot be deleted while they run.
async fn delete_all<T: Deletable>(
    driver: &Driver,
    mut items: Vec<T>,
    copies: Vec<JobInfo>,
    force: &Force,
    deleted: &mut Deleted<T>,
) -> Result<()> {
    for copy in copies {
        Job { driver, kind: copy.kind, subject: &copy.subject }.cancel().await?;
        // It may have been finished while the question waited.
        match find_exactly(driver, &copy.subject).await? {
            Some(item) => items.push(item),
            None => deleted.cancelled.push(copy),
        }
    }
    // Something may have come to refer to them meanwhile.
    check_unreferenced(driver, &items, force).await?;
    for item in items {
        item.delete(driver).await?;
        deleted.items.push(item);
    }
    Ok(())
}
